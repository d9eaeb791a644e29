//! The attention mask of padded rows, and the masks of more axes that rows may bring.

use fastcollate_core::columns::ATTENTION;
use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::placement::Placement;
use fastcollate_core::typing::Typing;
use fastcollate_core::{Error, with_element};

use crate::error::Result;
use crate::input::cells::Cells;
use crate::output::{Dense, Output};

/// Builds the attention mask: 1 for tokens and 0 for padding. For multiple choice, every `choices`
/// lines make one row of the batch.
pub fn of_padding(placement: &Placement, choices: Option<usize>, dtype: DType) -> Result<Output> {
    let [lines, width] = placement.dims();
    let mut mask = match choices {
        Some(count) => Output::new(ATTENTION, dtype, &[lines / count, count, width]),
        None => Output::new(ATTENTION, dtype, &[lines, width]),
    }?;
    with_element!(dtype, T => paint::<T>(mask.values(), placement, |_| true));
    Ok(mask)
}

/// Writes 1 for the pieces whose indices are `chosen`, and 0 elsewhere.
pub fn paint<T: Element>(mask: &mut [T], placement: &Placement, chosen: impl Fn(usize) -> bool) {
    let flag = |is_set| T::from_scalar(Scalar::Bool(is_set)).unwrap_or(T::zeroed());
    placement.paint(mask, T::zeroed(), |nth| flag(chosen(nth)));
}

/// Whether a mask says for each token which others it sees: (n, n), or (heads, n, n).
pub fn is_square(mask: &Cells<'_>) -> bool {
    mask.shapes.iter().any(|shape| shape.depth() > 2 || shape.depth() == 2 && shape.length() > 1)
}

pub fn stack_square(mask: Cells<'_>, width: usize) -> Result<Dense<'_>> {
    const ADVICE: &str = "such a mask is only stacked, so build it for the padded width";
    if let Some(row) = mask.shapes.iter().position(|shape| shape.dims().last() != Some(width)) {
        let problem = format!("{} for a width of {width}; {ADVICE}", mask.shapes[row]);
        return Err(Error::cell(row, ATTENTION, problem).into());
    }
    Dense::stacked(mask, Typing::Keep, ADVICE)
}

/// Refuses a pack's square mask if adjacent tokens of different documents attend to each other.
///
/// The mask may be boolean or additive. In either, a token attends to itself.
pub fn check_square(mask: &Output, placement: &Placement) -> Result<()> {
    let [lines, width] = placement.dims();
    let size = mask.size() / lines;
    let documents = placement.documents().filter(|document| !document.place.is_empty());
    for (before, document) in
        documents.clone().zip(documents.skip(1)).filter(|(a, b)| a.row == b.row)
    {
        let (last, first) = ((before.place.end - 1) % width, document.place.start % width);
        let value = |query, key| mask.integer(document.row * size + query * width + key);
        let sees = |query, key| value(query, key) == value(query, query);
        if size < width * width || sees(first, last) || sees(last, first) {
            let problem = "lets the documents of this pack see each other; remove the column, \
                           and they are kept apart";
            return Err(Error::cell(document.row, ATTENTION, problem).into());
        }
    }
    Ok(())
}
