//! Loss on replies only.

use std::ops::Range;
use std::sync::Arc;

use fastcollate_core::columns::LABELS;
use fastcollate_core::mask::replies::Replies;
use fastcollate_core::mask::{markers, turns};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PySlice;

use super::{Id, View, with_view};
use crate::collate::placed::Placed;
use crate::error::Result;

/// The bytes of each token of a vocabulary.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct Spelling(Arc<markers::Spelling>);

#[pymethods]
impl Spelling {
    #[new]
    fn new(tokens: Vec<PyBackedBytes>) -> Self {
        let mut spelling = markers::Spelling::default();
        for token in &tokens {
            spelling.push(token);
        }
        Self(Arc::new(spelling))
    }

    fn marker(&self, text: &[u8]) -> Result<Marker> {
        Ok(Marker(markers::Marker::text(self.0.clone(), text)?))
    }

    fn other_turns(&self, markers: Vec<PyBackedBytes>, special: Vec<usize>) -> Result<OtherTurns> {
        let markers: Vec<&[u8]> = markers.iter().map(|marker| &**marker).collect();
        Ok(OtherTurns(turns::OtherTurns::new(&self.0, &markers, &special)?))
    }
}

#[pyclass(frozen, module = "fastcollate._native")]
pub struct OtherTurns(turns::OtherTurns);

#[pymethods]
impl OtherTurns {
    /// The first row in which another role's turn has labels, and where it begins in the batch.
    fn find(
        &self,
        py: Python<'_>,
        placed: &Placed,
        eos_id: Option<i64>,
        ignore: i64,
    ) -> Result<Option<(usize, usize)>> {
        with_view!(py, placed, view => self.find_in(&view, eos_id, ignore))
    }
}

impl OtherTurns {
    fn find_in<T: Id>(
        &self,
        view: &View<'_, T>,
        eos_id: Option<i64>,
        ignore: i64,
    ) -> Result<Option<(usize, usize)>> {
        let Some(labels) = view.column(intern!(view.py(), LABELS))? else { return Ok(None) };
        let (labels, eos) = (labels.slice()?, eos_id.map(T::from_id).transpose()?);
        view.documents()?.check(LABELS, labels)?;
        let ignore = T::from_id(ignore)?;
        Ok(view.placement.documents().find_map(|document| {
            let at = self.0.find(&labels[document.place.clone()], eos, ignore)?;
            Some((document.row, document.place.start + at))
        }))
    }
}

#[pyclass(frozen, module = "fastcollate._native")]
pub struct Marker(markers::Marker);

#[pymethods]
impl Marker {
    #[new]
    fn new(ids: Vec<i64>) -> Self {
        Self(markers::Marker::Ids(ids))
    }
}

/// Yields the row and the tokens of each document that has no response marker.
///
/// One at a time, since PyO3 panics if memory runs out while it builds a list of them all.
#[pyclass(module = "fastcollate._native")]
pub struct Unmarked {
    /// Of one dimension.
    ids: Py<PyAny>,
    rows: std::vec::IntoIter<(usize, Range<usize>)>,
}

#[pymethods]
impl Unmarked {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<(usize, Bound<'py, PyAny>)>> {
        let Some((row, tokens)) = self.rows.next() else { return Ok(None) };
        let tokens = PySlice::new(py, tokens.start.cast_signed(), tokens.end.cast_signed(), 1);
        Ok(Some((row, self.ids.bind(py).get_item(tokens)?.call_method0("tolist")?)))
    }
}

/// Sets `labels`.
#[pyfunction]
pub fn reply_labels(
    py: Python<'_>,
    placed: &Placed,
    response: &Marker,
    instructions: Vec<Bound<'_, Marker>>,
    eos_id: Option<i64>,
    ignore: i64,
) -> Result<Unmarked> {
    let instructions: Vec<_> = instructions.iter().map(|marker| &marker.get().0).collect();
    with_view!(py, placed, view => run(&view, response, &instructions, eos_id, ignore))
}

fn run<T: Id>(
    view: &View<'_, T>,
    response: &Marker,
    instructions: &[&markers::Marker],
    eos_id: Option<i64>,
    ignore: i64,
) -> Result<Unmarked> {
    let documents = view.documents()?;
    let replies = Replies {
        response: &response.0,
        instructions,
        eos: eos_id.map(T::from_id).transpose()?,
        ignore: T::from_id(ignore)?,
    };
    let mut labels = view.output("labels")?;
    let rows = view.with_ids(|ids| Ok(replies.label(&documents, ids, labels.values())?))?;
    view.hide_shift_labels(labels.written(), replies.ignore)?;
    view.set("labels", labels)?;
    if rows.is_empty() {
        return Ok(Unmarked { ids: view.py().None(), rows: Vec::new().into_iter() });
    }
    Ok(Unmarked { ids: view.ids.call_method0("ravel")?.unbind(), rows: rows.into_iter() })
}
