//! Finds the padding of rows that came padded, but with no attention mask.

use std::sync::Arc;

use fastcollate_core::placement::Placement;
use fastcollate_core::prepadded::PadToken;
use pyo3::prelude::*;

use super::{Id, View, with_view};
use crate::collate::placed::Placed;
use crate::error::Result;

/// The same batch, in which a run of `pad_id` at either end of a document is no part of it.
#[pyfunction]
pub fn trim(py: Python<'_>, placed: &Placed, pad_id: i64, is_bos: bool) -> Result<Placed> {
    let pad = PadToken { id: pad_id, is_bos, is_eos: false };
    let placement: Result<_> = with_view!(py, placed, view => run(&view, pad));
    Ok(Placed {
        placement: Some(Arc::new(placement?)),
        ..placed.with_columns(placed.columns.clone_ref(py))
    })
}

fn run<T: Id>(view: &View<'_, T>, pad: PadToken) -> Result<Placement> {
    view.with_ids(|ids| {
        Ok(view.placement.narrowed(|place| {
            let kept = pad.tokens(&ids[place.clone()]);
            place.start + kept.start..place.start + kept.end
        })?)
    })
}
