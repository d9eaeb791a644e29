//! A shortcut for the usual batch: a tokenizer's integers, and perhaps a label for each row or token.
//!
//! Planning takes longer than copying when rows are short. Here the ids alone give the plan, and
//! every other cell is checked as it is copied. The shortcut gives exactly what [`Job`] would, or
//! nothing: it words no error, and leaves any batch with a doubt in it to the general rules.
//!
//! [`Job`]: super::padding::Job

use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::error::{try_collect, try_vec};
use fastcollate_core::layout::Piece;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyType};

use super::options::{Layout, Task};
use super::padding::{Padded, write_mask};
use super::rules::ATTENTION;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::container::Container;
use crate::input::table::{Column, Table};
use crate::output::Output;

/// Past this many elements in a column planning costs nothing to speak of, and a fault should be
/// found before any memory is taken.
const MAX_ELEMENTS: usize = 1 << 22;

/// What `DataCollatorWithPadding` returns, if the batch is a usual one: a `batch_type` of the
/// tensors that `wrap` makes of NumPy's arrays.
#[pyfunction]
pub fn pad_usual<'py>(
    rows: &Bound<'py, PyList>,
    layout: Layout<'py>,
    framework: Framework,
    wrap: &Bound<'py, PyAny>,
    batch_type: &Bound<'py, PyType>,
) -> Result<Option<Bound<'py, PyDict>>> {
    let py = rows.py();
    // Rows of other types take longer to sort into columns than to plan.
    if !rows.iter().next().is_some_and(|row| crate::input::table::is_dict_backed(&row)) {
        return Ok(None);
    }
    let table = Table::read(rows, layout.naming())?;
    let Some(usual) = Usual::of(&table, &layout, Task::Any, framework.dtypes().int) else {
        return Ok(None);
    };
    let batch = batch_type.call0()?.cast_into::<PyDict>().map_err(PyErr::from)?;
    let mut labels = None;
    for (column, output) in usual.outputs {
        let tensor = wrap.call1((output.finish(py)?,))?;
        match column {
            Some(column) if column.name == "label" => labels = Some(tensor),
            _ => batch.set_item(key_of(py, column), tensor)?,
        }
    }
    if let Some(labels) = labels {
        batch.set_item(intern!(py, "labels"), labels)?;
    }
    Ok(Some(batch))
}

/// The batch that an objective starts from, if it is a usual one with no labels.
pub fn for_objective(
    table: &Table<'_>,
    layout: &Layout<'_>,
    task: Task,
    int: DType,
) -> Result<Option<Padded>> {
    let py = layout.main.py();
    let Some(Usual { outputs, pieces, width }) = Usual::of(table, layout, task, int) else {
        return Ok(None);
    };
    let mut padded = Padded::new(PyDict::new(py).unbind());
    for (column, output) in outputs {
        padded.columns.bind(py).set_item(key_of(py, column), output.finish(py)?)?;
    }
    padded.has_own_mask = table.get(ATTENTION).is_some();
    padded.has_padding = pieces.iter().any(|piece| piece.take.len() < width);
    padded.extents = Some(try_collect(pieces.iter().map(|piece| [piece.at, piece.end()]))?);
    Ok(Some(padded))
}

fn key_of<'a, 'py>(py: Python<'py>, column: Option<&'a Column<'py>>) -> &'a Bound<'py, PyAny> {
    column.map_or_else(|| intern!(py, ATTENTION).as_any(), |column| &column.key)
}

struct Usual<'a, 'py> {
    /// In the table's order. An attention mask that the rows lack comes last, with no column.
    outputs: Vec<(Option<&'a Column<'py>>, Output)>,
    pieces: Vec<Piece>,
    width: usize,
}

/// What becomes of a column.
enum Plan<T> {
    PaddedWith(T),
    Classes,
    Dropped,
}

impl<'a, 'py> Usual<'a, 'py> {
    fn of(table: &'a Table<'py>, layout: &Layout<'py>, task: Task, int: DType) -> Option<Self> {
        match int {
            _ if layout.pad_values.is_some() || layout.loss_mask.is_some() || table.is_bare => None,
            DType::I64 => Self::write::<i64>(table, layout, task),
            DType::I32 => Self::write::<i32>(table, layout, task),
            _ => None,
        }
    }

    fn write<T: Element>(table: &'a Table<'py>, layout: &Layout<'py>, task: Task) -> Option<Self> {
        let main = layout.main.to_str().ok()?;
        let ids = table.get(main)?.cells()?;
        // Every column must come in it: beside lists of ids, an array may keep its own dtype.
        let container = Container::of(&ids[0])?;
        let length = container.length(&ids[0])?;
        // Row 0 shows nearly every batch that is not a usual one, before any work is done.
        let plan = |column: &Column<'_>| {
            let cell = &column.cells().filter(|_| column.key.is_instance_of::<PyString>())?[0];
            let pad = match column.name.as_str() {
                name if name == main => container.number(&layout.pad_id)?,
                ATTENTION => T::zeroed(),
                "token_type_ids" | "special_tokens_mask" if task == Task::IdsOnly => {
                    return Some(Plan::Dropped);
                }
                "token_type_ids" => container.number(&layout.pad_type_id)?,
                "special_tokens_mask" => T::from_scalar(Scalar::Int(1))?,
                name if task != Task::Any || !matches!(name, "label" | "labels") => return None,
                _ if container.number::<T>(cell).is_some() => return Some(Plan::Classes),
                _ => T::from_scalar(Scalar::Int(-100))?,
            };
            (container.length(cell)? == length).then_some(Plan::PaddedWith(pad))
        };
        let plans = table.columns.iter().map(plan).collect::<Option<Vec<_>>>()?;

        let (pieces, width) = place(ids, container, layout)?;
        let output = |dims: &[usize]| Output::new(main, T::DTYPE, dims).ok();
        let mut outputs = try_vec(table.columns.len() + 1).ok()?;
        for (column, plan) in table.columns.iter().zip(plans) {
            let (cells, mut out) = (column.cells()?, None);
            match plan {
                Plan::PaddedWith(pad) => {
                    let values = out.insert(output(&[table.rows, width])?).values();
                    container.pad(cells, &pieces, pad, values)?;
                }
                Plan::Classes => {
                    let values = out.insert(output(&[table.rows])?).values::<T>();
                    for (slot, cell) in values.iter_mut().zip(cells) {
                        *slot = container.number(cell)?;
                    }
                }
                Plan::Dropped => {}
            }
            outputs.extend(out.map(|out| (Some(column), out)));
        }
        if layout.adds_mask && table.get(ATTENTION).is_none() {
            let mut mask = output(&[table.rows, width])?;
            write_mask::<T>(mask.values(), &pieces);
            outputs.push((None, mask));
        }
        Some(Self { outputs, pieces, width })
    }
}

/// Where each row goes, and the width. No row is empty, and none is to be cut.
fn place(
    ids: &[Bound<'_, PyAny>],
    container: Container<'_>,
    layout: &Layout<'_>,
) -> Option<(Vec<Piece>, usize)> {
    let whole = |cell| Piece { take: 0..container.length(cell).unwrap_or(0), at: 0 };
    let mut pieces = try_collect(ids.iter().map(whole)).ok()?;
    let lengths = pieces.iter().map(|piece| piece.take.end);
    let longest = layout.cut.map_or(MAX_ELEMENTS, |(limit, _)| limit);
    if !lengths.clone().all(|length| (1..=longest).contains(&length)) {
        return None;
    }
    let width = layout.width.of("", lengths).ok()?;
    for piece in &mut pieces {
        *piece = Piece::new(piece.take.clone(), width, layout.side);
    }
    (width.checked_mul(ids.len())? <= MAX_ELEMENTS).then_some((pieces, width))
}
