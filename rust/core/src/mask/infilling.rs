//! Fill-in-the-middle (Bavarian et al., 2022): a document's middle moves to its end.

use std::ops::Range;

use super::{Documents, Draws, Token};
use crate::Result;
use crate::error::{try_push, try_vec};
use crate::placement::Placement;
use crate::rng::{Chance, Rng};

pub struct Infilling<'a, T> {
    pub rate: Chance,
    /// Of the reordered documents, the share that has the suffix before the prefix.
    pub suffix_first_rate: Chance,
    /// For the prefix, the suffix and the middle.
    pub sentinels: [T; 3],
    pub bos: Option<T>,
    /// The tokens that end a text or a file. A run of them at a document's edge stays there.
    pub terminators: &'a [T],
    /// The terminators at which the model stops generating a middle.
    pub stops: &'a [T],
    /// Added after a middle that none of `stops` follows.
    pub end: Option<T>,
    /// Whether terminators divide a document into files, of which one is reordered.
    pub has_files: bool,
    /// The tokens that begin a repository's name, which is no file.
    pub headers: &'a [T],
}

/// What becomes of one document. All are positions in the batch that it comes from.
pub struct Order {
    pub row: usize,
    whole: Range<usize>,
    cuts: Option<Cuts>,
}

struct Cuts {
    /// The prefix, the middle and the suffix. What lies around them stays in place.
    text: Range<usize>,
    middle: Range<usize>,
    is_suffix_first: bool,
    ending: Ending,
}

/// What tells the model that a middle is over.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    OwnToken,
    AddedToken,
    Nothing,
}

impl Order {
    pub fn length(&self) -> usize {
        let added = |cuts: &Cuts| 3 + usize::from(cuts.ending == Ending::AddedToken);
        self.whole.len() + self.cuts.as_ref().map_or(0, added)
    }
}

/// The first row in which nothing ends a middle.
///
/// A pack may be a window of a longer text, so its last document may just have been cut off.
pub fn row_with_endless_middle(plan: &[Order], are_packs: bool) -> Option<usize> {
    let is_endless = |&(number, order): &(usize, &Order)| {
        let is_last = plan.get(number + 1).is_none_or(|next| next.row != order.row);
        order.cuts.as_ref().is_some_and(|cuts| {
            let is_cut_off = are_packs && is_last && cuts.text.end == order.whole.end;
            cuts.ending == Ending::Nothing && !is_cut_off
        })
    };
    plan.iter().enumerate().find(is_endless).map(|(_, order)| order.row)
}

impl<T: Token> Infilling<'_, T> {
    pub fn plan(&self, documents: &Documents<T>, ids: &[T], draws: Draws) -> Result<Vec<Order>> {
        let mut plan = try_vec(documents.placement.pieces().len())?;
        for (number, (document, whole)) in documents.iter().enumerate() {
            let mut rng = draws.for_document(number, &ids[whole.clone()])?;
            let cuts = self.cuts(&ids[..whole.end], whole.start, &mut rng);
            try_push(&mut plan, Order { row: document.row, whole, cuts })?;
        }
        Ok(plan)
    }

    /// For the document `ids[start..]`. Both cuts are uniform, so any part may be empty.
    fn cuts(&self, ids: &[T], start: usize, rng: &mut Rng) -> Option<Cuts> {
        if rng.bits(self.rate, 1) == 0 {
            return None;
        }
        let text = if self.has_files {
            self.random_file(ids, start, rng)?
        } else {
            // A document that begins with the sentinel was reordered beforehand.
            self.text(ids, start..ids.len()).filter(|text| ids[text.start] != self.sentinels[0])?
        };
        let [a, b] = [(); 2].map(|()| text.start + rng.below(text.len() + 1));
        let is_suffix_first = rng.bits(self.suffix_first_rate, 1) == 1;
        let ending = match (ids.get(text.end), self.end) {
            (Some(next), _) if self.stops.contains(next) => Ending::OwnToken,
            (_, Some(_)) => Ending::AddedToken,
            (_, None) => Ending::Nothing,
        };
        Some(Cuts { text, middle: a.min(b)..a.max(b), is_suffix_first, ending })
    }

    /// `range` without its BOS and the terminators at its edges, unless that leaves nothing.
    fn text(&self, ids: &[T], mut range: Range<usize>) -> Option<Range<usize>> {
        let is_text = |&at: &usize| !self.terminators.contains(&ids[at]);
        range.start += usize::from(!range.is_empty() && Some(ids[range.start]) == self.bos);
        Some(range.clone().find(is_text)?..range.rfind(is_text)? + 1)
    }

    /// One of the files of the document `ids[start..]`, with a chance in proportion to its length.
    fn random_file(&self, ids: &[T], start: usize, rng: &mut Rng) -> Option<Range<usize>> {
        let mut files = ids[start..]
            .split(|id| self.terminators.contains(id))
            .scan(start, |next, file| {
                let range = *next..*next + file.len();
                *next = range.end + 1;
                Some(range)
            })
            .filter_map(|file| self.text(ids, file))
            .filter(|file| !self.headers.contains(&ids[file.start]))
            .filter(|file| !ids[file.clone()].contains(&self.sentinels[0]));
        let tokens: usize = files.clone().map(|file| file.len()).sum();
        let (chosen, mut passed) = ((tokens > 0).then(|| rng.below(tokens))?, 0);
        files.find(|file| {
            passed += file.len();
            passed > chosen
        })
    }

    /// Writes each document where `places` has it, and `pad` elsewhere.
    pub fn apply(&self, ids: &[T], plan: &[Order], places: &Placement, pad: T, out: &mut [T]) {
        let [to_prefix, to_suffix, to_middle] = self.sentinels.each_ref().map(std::slice::from_ref);
        let Ok(()) = places.write(out, 1, pad, |number, _, mut slots| {
            let Order { whole, cuts, .. } = &plan[number];
            let Some(Cuts { text, middle, is_suffix_first, ending }) = cuts else {
                slots.copy_from_slice(&ids[whole.clone()]);
                return Ok(());
            };
            let (prefix, suffix) = (&ids[text.start..middle.start], &ids[middle.end..text.end]);
            let (early, late) =
                if *is_suffix_first { (&[][..], prefix) } else { (prefix, &[][..]) };
            let (before, after) = (&ids[whole.start..text.start], &ids[text.end..whole.end]);
            let middle = &ids[middle.clone()];
            let end = if *ending == Ending::AddedToken { self.end.as_slice() } else { &[] };
            for part in
                [before, to_prefix, early, to_suffix, suffix, to_middle, late, middle, end, after]
            {
                let (head, rest) = slots.split_at_mut(part.len());
                head.copy_from_slice(part);
                slots = rest;
            }
            Ok::<_, std::convert::Infallible>(())
        });
    }
}
