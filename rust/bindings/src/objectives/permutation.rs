//! Permutation language modelling.

use fastcollate_core::element::DType;
use fastcollate_core::mask::permutation::{Permutation, identities};
use fastcollate_core::mask::words::{WordBreaks, Words};
use pyo3::prelude::*;

use super::{DrawOptions, Id, View, VocabularyArrays, with_view};
use crate::collate::placed::Placed;
use crate::error::Result;
use crate::output::Output;

/// Masks `input_ids` in place, and sets `perm_mask`, `target_mapping` and `labels`.
#[pyfunction]
pub fn permute(
    py: Python<'_>,
    placed: &Placed,
    options: (i64, f64, usize),
    vocabulary: VocabularyArrays<'_>,
    draws: DrawOptions,
) -> Result<()> {
    with_view!(py, placed, view => run(&view, options, &vocabulary, draws))
}

fn run<T: Id>(
    view: &View<'_, T>,
    (mask_id, probability, max_span): (i64, f64, usize),
    vocabulary: &VocabularyArrays<'_>,
    draws: DrawOptions,
) -> Result<()> {
    let (documents, [lines, width]) = (view.documents()?, view.placement.dims());
    let dims = [lines, width, width];
    let mut hidden = Output::new("perm_mask", DType::F32, &dims)?;
    let mut mapping = Output::new("target_mapping", DType::F32, &dims)?;
    let mut labels = view.output("labels")?;
    let permutation = Permutation { mask_id: T::from_id(mask_id)?, probability, max_span };
    let vocabulary = vocabulary.borrow()?;
    let words =
        Words { documents: &documents, vocabulary, special: None, breaks: WordBreaks::Tokens };
    view.with_ids(|ids| {
        Ok(permutation.apply(&words, draws.into(), ids, labels.values(), hidden.values())?)
    })?;
    identities(mapping.values(), width);
    view.set("perm_mask", hidden)?;
    view.set("target_mapping", mapping)?;
    view.set("labels", labels)
}
