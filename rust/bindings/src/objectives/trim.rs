//! Finds the padding of rows that came padded, but with no attention mask.

use pyo3::prelude::*;

use super::{Id, View, with_view};
use crate::collate::padding::Padded;
use crate::error::Result;

/// The same batch, whose rows end (or start) before their run of `pad_id`.
#[pyfunction]
pub fn trim(py: Python<'_>, padded: &Padded, pad_id: i64, is_left: bool) -> Result<Padded> {
    let extents: Result<_> = with_view!(py, padded, view => run(&view, pad_id, is_left));
    Ok(Padded { extents: Some(extents?), ..padded.with_columns(padded.columns.clone_ref(py))? })
}

fn run<T: Id>(view: &View<'_, T>, pad_id: i64, is_left: bool) -> Result<Vec<[usize; 2]>> {
    let (grid, mut extents) = (view.grid()?, view.extents.clone());
    view.with_ids(|ids| {
        for (row, [start, end]) in extents.iter_mut().enumerate() {
            let (tokens, is_pad) = (ids[grid.given(row)].iter(), |&&id: &&T| id.into() == pad_id);
            if is_left {
                *start += tokens.take_while(is_pad).count();
            } else {
                *end -= tokens.rev().take_while(is_pad).count();
            }
        }
        Ok(extents)
    })
}
