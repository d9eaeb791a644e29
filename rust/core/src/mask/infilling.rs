//! Fill-in-the-middle (Bavarian et al., 2022): a document's middle moves to its end.

use std::ops::Range;

use super::{Documents, Draws, Token};
use crate::Result;
use crate::error::{try_push, try_vec};
use crate::placement::Placement;
use crate::rng::Chance;

pub struct Infilling<T> {
    pub rate: Chance,
    /// Of the reordered documents, the share that has the suffix before the prefix.
    pub suffix_first_rate: Chance,
    /// For the prefix, the suffix and the middle.
    pub sentinels: [T; 3],
    pub bos: Option<T>,
    pub eos: Option<T>,
}

/// What becomes of one document. All are positions in the batch that it comes from.
pub struct Order {
    pub row: usize,
    whole: Range<usize>,
    cuts: Option<Cuts>,
}

struct Cuts {
    /// Without BOS and EOS.
    text: Range<usize>,
    middle: Range<usize>,
    is_suffix_first: bool,
}

impl Order {
    pub fn length(&self) -> usize {
        self.whole.len() + if self.cuts.is_some() { 3 } else { 0 }
    }
}

impl<T: Token> Infilling<T> {
    /// Both cuts are uniform, so any of the three parts may be empty.
    pub fn plan(&self, documents: &Documents<T>, ids: &[T], draws: Draws) -> Result<Vec<Order>> {
        let mut plan = try_vec(documents.placement.pieces().len())?;
        for (number, (document, whole)) in documents.iter().enumerate() {
            let tokens = &ids[whole.clone()];
            let start = whole.start
                + usize::from(self.bos.is_some() && tokens.first() == self.bos.as_ref());
            let end =
                whole.end - usize::from(self.eos.is_some() && tokens.last() == self.eos.as_ref());
            let (mut rng, mut cuts) = (draws.for_document(number, tokens)?, None);
            // A document that begins with the sentinel was reordered beforehand.
            if start < end && ids[start] != self.sentinels[0] && rng.bits(self.rate, 1) == 1 {
                let [a, b] = [(); 2].map(|()| start + rng.below(end - start + 1));
                let is_suffix_first = rng.bits(self.suffix_first_rate, 1) == 1;
                cuts = Some(Cuts { text: start..end, middle: a.min(b)..a.max(b), is_suffix_first });
            }
            try_push(&mut plan, Order { row: document.row, whole, cuts })?;
        }
        Ok(plan)
    }

    /// Writes each document where `places` has it, and `pad` elsewhere.
    pub fn apply(&self, ids: &[T], plan: &[Order], places: &Placement, pad: T, out: &mut [T]) {
        let [to_prefix, to_suffix, to_middle] = self.sentinels.each_ref().map(std::slice::from_ref);
        let Ok(()) = places.write(out, 1, pad, |number, _, mut slots| {
            let Order { whole, cuts, .. } = &plan[number];
            let Some(Cuts { text, middle, is_suffix_first }) = cuts else {
                slots.copy_from_slice(&ids[whole.clone()]);
                return Ok(());
            };
            let (prefix, suffix) = (&ids[text.start..middle.start], &ids[middle.end..text.end]);
            let (early, late) =
                if *is_suffix_first { (&[][..], prefix) } else { (prefix, &[][..]) };
            let (bos, eos) = (&ids[whole.start..text.start], &ids[text.end..whole.end]);
            let middle = &ids[middle.clone()];
            for part in [bos, to_prefix, early, to_suffix, suffix, to_middle, late, middle, eos] {
                let (head, rest) = slots.split_at_mut(part.len());
                head.copy_from_slice(part);
                slots = rest;
            }
            Ok::<_, std::convert::Infallible>(())
        });
    }
}
