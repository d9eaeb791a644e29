//! Masked language modelling.

use fastcollate_core::Error;
use fastcollate_core::mask::masked_lm::{Corruption, Selection, mask};
use fastcollate_core::mask::words::{WordBreaks, Words};
use fastcollate_core::rng::Chance;
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{DrawOptions, Id, Values, View, VocabularyArrays, with_view};
use crate::collate::placed::Placed;
use crate::error::Result;

named_tuple! {
    /// `fastcollate.collators.shared.masking.Masking`.
    pub struct Masking<'py> {
        mask_id: i64,
        probability: f64,
        masked: f64,
        random: f64,
        at_least: usize,
        words: Bound<'py, PyString>,
        has_budget: bool,
    }
}

/// Corrupts `input_ids` in place, and sets `labels`.
#[pyfunction]
pub fn mask_tokens<'py>(
    placed: &Placed,
    masking: Masking<'py>,
    vocabulary: VocabularyArrays<'py>,
    draws: DrawOptions,
) -> Result<()> {
    with_view!(masking.words.py(), placed, view => run(&view, &masking, &vocabulary, draws))
}

fn run<'py, T: Id>(
    view: &View<'py, T>,
    masking: &Masking<'py>,
    vocabulary: &VocabularyArrays<'py>,
    draws: DrawOptions,
) -> Result<()> {
    let (py, documents, name) = (view.py(), view.documents()?, masking.words.to_str()?);
    let special = view.column(intern!(py, "special_tokens_mask"))?;
    let special = special.as_ref().map(Values::slice).transpose()?;
    special.map_or(Ok(()), |mask| documents.check("special_tokens_mask", mask))?;
    let column = match name {
        "tokens" | "markers" => None,
        _ => view.column(&masking.words)?,
    };
    let column = column.as_ref().map_or(Ok(&[][..]), Values::slice)?;
    let breaks = match name {
        "tokens" => WordBreaks::Tokens,
        "word_ids" => documents.check(name, column).map(|()| WordBreaks::WordIds(column))?,
        "offset_mapping" if column.len() == 2 * view.ids.len() => WordBreaks::Offsets(column),
        "offset_mapping" => {
            return Err(Error::column(name, "needs a start and an end for each token").into());
        }
        _ => WordBreaks::Markers,
    };
    let joined = if masking.has_budget { view.column(intern!(py, "chinese_ref"))? } else { None };
    let selection = if masking.has_budget {
        let joined = joined.as_ref().map_or(Ok(&[][..]), Values::slice)?;
        Selection::Budget { share: masking.probability, joined }
    } else {
        Selection::Independent(Chance::new(masking.probability))
    };
    let corruption = Corruption {
        mask_id: T::from_id(masking.mask_id)?,
        masked: Chance::new(masking.masked),
        random_if_unmasked: Chance::new(
            masking.random / (1.0 - masking.masked).max(f64::MIN_POSITIVE),
        ),
    };
    let words = Words { documents: &documents, vocabulary: vocabulary.borrow()?, special, breaks };
    let mut labels = view.output("labels")?;
    view.with_ids(|ids| {
        Ok(mask(
            &words,
            (selection, masking.at_least),
            corruption,
            draws.into(),
            ids,
            labels.values(),
        )?)
    })?;
    view.set("labels", labels)
}
