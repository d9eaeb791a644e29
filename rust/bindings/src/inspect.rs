//! The counting behind `show` and `describe`.

use fastcollate_core::batch_contents::{self, Batch, Document};
use fastcollate_core::columns::{ATTENTION, IDS};
use numpy::{PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::Result;
use crate::input::cells::Cells;
use crate::input::table::{Naming, Table};

#[pyclass(frozen, module = "fastcollate._native")]
pub struct SpecialIds(batch_contents::SpecialIds);

#[pymethods]
impl SpecialIds {
    #[new]
    #[pyo3(signature = (*, pad=None, mask=None, blank=Vec::new()))]
    fn new(pad: Option<i64>, mask: Option<i64>, blank: Vec<i64>) -> Self {
        Self(batch_contents::SpecialIds { pad, mask, blank })
    }
}

/// The core's `Contents`. `_native.pyi` describes the fields.
#[pyclass(frozen, get_all, module = "fastcollate._native")]
pub struct Contents {
    documents: Py<PyArray2<i64>>,
    tokens: usize,
    longest: usize,
    shared: usize,
    labelled: usize,
    labels_equal_to_id: usize,
    labels_on_mask_token: usize,
    largest_label: i64,
}

#[expect(clippy::cast_possible_wrap, reason = "these count what is in memory")]
fn signed(count: usize) -> i64 {
    count as i64
}

type Lines<'py> = PyReadonlyArray2<'py, i64>;

#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn contents_of(
    ids: Lines<'_>,
    mask: Option<Lines<'_>>,
    positions: Option<Lines<'_>>,
    labels: Option<Lines<'_>>,
    special: &SpecialIds,
) -> Result<Contents> {
    let batch = Batch {
        lines: ids.shape()[0],
        width: ids.shape()[1],
        ids: ids.as_slice()?,
        mask: mask.as_ref().map(Lines::as_slice).transpose()?,
        positions: positions.as_ref().map(Lines::as_slice).transpose()?,
        labels: labels.as_ref().map(Lines::as_slice).transpose()?,
    };
    let batch_contents::Contents { documents, shared, labels } =
        batch_contents::contents(batch, &special.0)?;
    let fields = |one: &Document| {
        let [tokens, labelled, line, start, end] =
            [one.tokens, one.labelled, one.line, one.span.start, one.span.end].map(signed);
        [tokens, labelled, one.last_label.unwrap_or(-1), line, start, end]
    };
    let table = PyArray1::from_iter(ids.py(), documents.iter().flat_map(fields));
    let tokens = documents.iter().map(|one| one.tokens);
    Ok(Contents {
        documents: table.reshape([documents.len(), 6])?.unbind(),
        tokens: tokens.clone().sum(),
        longest: tokens.max().unwrap_or(0),
        shared,
        labelled: labels.all,
        labels_equal_to_id: labels.equal_to_id,
        labels_on_mask_token: labels.on_mask_token,
        largest_label: labels.largest,
    })
}

/// For each of the `names` that the rows have, each row's length with its own padding and without.
///
/// A cell of several sequences has the length of its longest.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn row_lengths<'py>(
    rows: &Bound<'py, PyAny>,
    fields: Option<Vec<Bound<'py, PyAny>>>,
    ids: &Bound<'py, PyString>,
    names: Vec<String>,
) -> Result<Vec<Option<Bound<'py, PyArray2<i64>>>>> {
    let table = Table::read(rows, Naming { fields: fields.as_deref(), bare: Some(ids) })?;
    let measure = |name: &String| {
        let Some(cells) = sequences(&table, name) else { return Ok(None) };
        let mask = name.strip_suffix(IDS).map(|prefix| format!("{prefix}{ATTENTION}"));
        let mask = mask.and_then(|mask| sequences(&table, &mask));
        let (mut lengths, mut scratch) = (Vec::with_capacity(2 * table.rows), Vec::new());
        for row in 0..table.rows {
            let length = longest(&cells, row)?;
            let mask = mask.as_ref().filter(|mask| mask.shapes[row].dims().eq([length]));
            let mask = mask.map(|mask| mask.integers(row, &mut scratch)).transpose()?;
            let hidden = mask.map_or(0, |mask| mask.iter().filter(|&&value| value == 0).count());
            lengths.extend([length, length - hidden].map(signed));
        }
        Ok(Some(PyArray1::from_vec(rows.py(), lengths).reshape([table.rows, 2])?))
    };
    names.iter().map(measure).collect()
}

/// A column of numbers, without the first axis of cells of the shape (1, n).
fn sequences<'py>(table: &Table<'py>, name: &str) -> Option<Cells<'py>> {
    let mut cells = table.get(name)?.numbers().ok()?;
    cells.squeeze(|_, shape| shape.depth() == 2).ok()?;
    Some(cells)
}

fn longest(cells: &Cells<'_>, row: usize) -> Result<usize> {
    let shape = cells.shapes[row];
    if shape.depth() < 2 {
        return Ok(shape.length());
    }
    let items = cells.regrouped((0..shape.length()).map(|item| (row, Some(item))))?;
    Ok(items.lengths().max().unwrap_or(0))
}
