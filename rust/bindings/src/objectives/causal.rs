//! Labels for causal language modelling.

use fastcollate_core::Error;
use fastcollate_core::mask::causal::{hide, labels_by_id, labels_by_position};
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{Id, View, with_view};
use crate::collate::padding::Padded;
use crate::error::Result;

/// Sets `labels` to the ids, hiding those equal to `pad_id` or, if that is `None`, the padding.
/// Returns the first row in which a real token was hidden.
#[pyfunction]
pub fn causal_labels(
    py: Python<'_>,
    padded: &Padded,
    pad_id: Option<i64>,
) -> Result<Option<usize>> {
    fn run<T: Id>(view: &View<'_, T>, pad_id: Option<i64>) -> Result<Option<usize>> {
        let grid = view.grid()?;
        let mut labels = view.output("labels", grid.width)?;
        let loser = view.with_ids(|ids| {
            let Some(pad_id) = pad_id else {
                labels_by_position(&grid, ids, T::IGNORE, labels.values());
                return Ok(None);
            };
            Ok(labels_by_id(&grid, ids, T::from_id(pad_id)?, labels.values()))
        })?;
        view.set("labels", labels)?;
        Ok(loser)
    }
    with_view!(py, padded, view => run(&view, pad_id))
}

/// Hides the labels where the column `mask` is 0.
#[pyfunction]
pub fn hide_labels(padded: &Padded, mask: &Bound<'_, PyString>) -> Result<()> {
    fn run<'py, T: Id>(view: &View<'py, T>, key: &Bound<'py, PyString>) -> Result<()> {
        let (grid, name) = (view.grid()?, key.to_string());
        let missing = |name: &str| Error::cell(0, name, "missing, but loss_mask needs it");
        let mask = view.column(key)?.ok_or_else(|| missing(&name))?;
        let given = view.column(intern!(view.py(), "labels"))?.ok_or_else(|| missing("labels"))?;
        grid.check(&name, mask.slice()?)?;
        grid.check("labels", given.slice()?)?;
        let mut labels = view.output("labels", grid.width)?;
        labels.values().copy_from_slice(given.slice()?);
        hide(labels.values(), mask.slice()?, T::IGNORE);
        view.set("labels", labels)
    }
    with_view!(mask.py(), padded, view => run(&view, mask))
}
