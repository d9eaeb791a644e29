//! Masked language modelling.

use fastcollate_core::Error;
use fastcollate_core::mask::tokens::{Corruption, Selection, mask};
use fastcollate_core::mask::words::{Boundaries, Words};
use fastcollate_core::rng::Chance;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{DrawOptions, Id, Values, View, VocabularyArrays, with_view};
use crate::collate::padding::Padded;
use crate::error::Result;

from_attributes! {
    /// `fastcollate.masking.tokens.Masking`.
    pub struct Masking<'py> {
        mask_id: i64,
        probability: f64,
        masked: f64,
        random: f64,
        at_least: usize,
        /// "tokens", "markers", "budget", or the column that has the words.
        words: Bound<'py, PyString>,
    }
}

/// Corrupts `input_ids` in place, and sets `labels`.
#[pyfunction]
pub fn mask_tokens<'py>(
    padded: &Padded,
    masking: Masking<'py>,
    vocabulary: VocabularyArrays<'py>,
    draws: DrawOptions,
) -> Result<()> {
    with_view!(masking.words.py(), padded, view => run(&view, &masking, &vocabulary, draws))
}

fn run<'py, T: Id>(
    view: &View<'py, T>,
    masking: &Masking<'py>,
    vocabulary: &VocabularyArrays<'py>,
    draws: DrawOptions,
) -> Result<()> {
    let (py, grid, name) = (view.py(), view.grid()?, masking.words.to_str()?);
    let special = view.column(intern!(py, "special_tokens_mask"))?;
    let special = special.as_ref().map(Values::slice).transpose()?;
    special.map_or(Ok(()), |mask| grid.check("special_tokens_mask", mask))?;
    let column = match name {
        "tokens" | "markers" => None,
        "budget" => view.column(intern!(py, "chinese_ref"))?,
        _ => view.column(&masking.words)?,
    };
    let column = column.as_ref().map_or(Ok(&[][..]), Values::slice)?;
    let boundaries = match name {
        "tokens" => Boundaries::Tokens,
        "word_ids" => grid.check(name, column).map(|()| Boundaries::WordIds(column))?,
        "offset_mapping" if column.len() == 2 * grid.rows() * grid.width => {
            Boundaries::Offsets(column)
        }
        "offset_mapping" => {
            return Err(Error::column(name, "needs a start and an end for each token").into());
        }
        _ => Boundaries::Markers,
    };
    let selection = if name == "budget" {
        Selection::Budget { share: masking.probability, joined: column }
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
    let words = Words { grid: &grid, vocabulary: vocabulary.borrow()?, special, boundaries };
    let mut labels = view.output("labels", grid.width)?;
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
