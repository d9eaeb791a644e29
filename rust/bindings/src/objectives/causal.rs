//! Labels for causal language modelling.

use fastcollate_core::Error;
use fastcollate_core::boundaries::hide_first_tokens;
use fastcollate_core::element::Scalar;
use fastcollate_core::mask::causal::{hide, labels_by_id, labels_by_position};
use fastcollate_core::prepadded::learnt;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{Id, View, with_view};
use crate::collate::placed::Placed;
use crate::error::Result;
use crate::input::value::scalar;

/// Sets `labels` to the ids, hiding those equal to `pad_id` or, if that is `None`, the padding.
/// Returns the first row in which a real token was hidden, and the first whose padding was not.
#[pyfunction]
pub fn causal_labels(
    py: Python<'_>,
    placed: &Placed,
    pad_id: Option<i64>,
) -> Result<[Option<usize>; 2]> {
    fn run<T: Id>(view: &View<'_, T>, pad_id: Option<i64>) -> Result<[Option<usize>; 2]> {
        let (documents, mut labels) = (view.documents()?, view.output("labels")?);
        let row_with_hidden_label = view.with_ids(|ids| {
            let Some(pad_id) = pad_id else {
                labels_by_position(&documents, ids, labels.values());
                return Ok(None);
            };
            Ok(labels_by_id(&documents, ids, T::from_id(pad_id)?, labels.values()))
        })?;
        let is_learnt = |at| !documents.attends(at) && labels.written::<T>()[at] != T::IGNORE;
        let row_with_learnt_padding = learnt(&view.placement, is_learnt);
        view.set("labels", labels)?;
        Ok([row_with_hidden_label, row_with_learnt_padding])
    }
    with_view!(py, placed, view => run(&view, pad_id))
}

/// Hides the labels where the column `mask` is 0.
#[pyfunction]
pub fn hide_labels(placed: &Placed, mask: &Bound<'_, PyString>) -> Result<()> {
    fn run<'py, T: Id>(view: &View<'py, T>, key: &Bound<'py, PyString>) -> Result<()> {
        let name = key.to_str()?;
        let mask = view
            .column(key)?
            .ok_or_else(|| Error::cell(0, name, "missing, but loss_mask needs it"))?;
        let mask = mask.slice()?;
        view.documents()?.check(name, mask)?;
        view.hide_shift_labels(mask, T::from(0))?;
        view.with_labels(|labels| hide(labels, mask, T::IGNORE))
    }
    with_view!(mask.py(), placed, view => run(&view, mask))
}

/// Gives the first token of each document the label `separator`.
#[pyfunction]
pub fn hide_first_labels(placed: &Placed, separator: &Bound<'_, PyAny>) -> Result<()> {
    fn run<T: Id>(view: &View<'_, T>, separator: Scalar) -> Result<()> {
        let misfit = || Error::Batch(format!("separator_id {separator} does not fit {}", T::DTYPE));
        let separator = T::from_scalar(separator).ok_or_else(misfit)?;
        view.with_labels(|labels| hide_first_tokens(&view.placement, labels, separator))
    }
    with_view!(separator.py(), placed, view => run(&view, scalar("separator_id", separator)?))
}
