//! Loss on replies only.

use std::sync::Arc;

use fastcollate_core::mask::markers;
use fastcollate_core::mask::replies::Replies;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::{Id, View, with_view};
use crate::collate::padding::Padded;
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

/// Sets `labels`, and returns each row that has no response marker, with its tokens.
#[pyfunction]
pub fn reply_labels(
    py: Python<'_>,
    padded: &Padded,
    response: &Marker,
    instruction: Option<&Marker>,
    eos_id: Option<i64>,
    ignore: i64,
) -> Result<Vec<(usize, Vec<i64>)>> {
    with_view!(py, padded, view => run(&view, response, instruction, eos_id, ignore))
}

fn run<T: Id>(
    view: &View<'_, T>,
    response: &Marker,
    instruction: Option<&Marker>,
    eos_id: Option<i64>,
    ignore: i64,
) -> Result<Vec<(usize, Vec<i64>)>> {
    let grid = view.grid()?;
    let replies = Replies {
        response: &response.0,
        instruction: instruction.map(|marker| &marker.0),
        eos: eos_id.map(T::from_id).transpose()?,
        ignore: T::from_id(ignore)?,
    };
    let mut labels = view.output("labels", grid.width)?;
    let unmarked = view.with_ids(|ids| {
        let rows = replies.label(&grid, ids, labels.values());
        let tokens = |row| ids[grid.tokens(row)].iter().map(|&id| id.into()).collect();
        Ok(rows.into_iter().map(|row| (row, tokens(row))).collect())
    })?;
    view.set("labels", labels)?;
    Ok(unmarked)
}
