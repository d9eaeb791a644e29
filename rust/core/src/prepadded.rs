//! Finds the padding that a row brought with it, where a model would learn it or attend to it.
//!
//! Padding lies at a row's edges, so only those are looked at, and a clean batch costs nearly nothing.

use std::ops::Range;

use crate::placement::Placement;

/// The pad token, and whether a row may also begin or end with it as a real token.
#[derive(Clone, Copy, Debug)]
pub struct PadToken {
    pub id: i64,
    pub is_bos: bool,
    pub is_eos: bool,
}

impl PadToken {
    /// The positions of `ids` that are not padding.
    pub fn tokens<T: Copy + Into<i64>>(self, ids: &[T]) -> Range<usize> {
        // One alone is a real token wherever the pad token has another role.
        let padding = |run: usize, stays: bool| match run {
            1 if self.is_bos || self.is_eos => 0,
            _ => run.saturating_sub(stays.into()),
        };
        let is_pad = |id: &&T| (**id).into() == self.id;
        let end = ids.len() - padding(ids.iter().rev().take_while(is_pad).count(), self.is_eos);
        padding(ids[..end].iter().take_while(is_pad).count(), self.is_bos)..end
    }
}

/// A row that begins or ends with the pad id where `attends` holds, and whether with two or more.
///
/// It is the first row with two or more or, if there is none, the first with one.
pub fn attended(
    placement: &Placement,
    is_pad: impl Fn(usize) -> bool,
    attends: impl Fn(usize) -> bool,
) -> Option<(usize, bool)> {
    let mut single = None;
    for document in placement.documents() {
        let counts = |at: &usize| is_pad(*at) && attends(*at);
        let first = document.place.clone().take(2).take_while(counts).count();
        match first.max(document.place.rev().take(2).take_while(counts).count()) {
            0 => {}
            1 => single = single.or(Some((document.row, false))),
            _ => return Some((document.row, true)),
        }
    }
    single
}

/// The first row for whose first or last position `is_learnt` holds.
pub fn learnt(placement: &Placement, is_learnt: impl Fn(usize) -> bool) -> Option<usize> {
    let at_an_edge = |place: &Range<usize>| is_learnt(place.start) || is_learnt(place.end - 1);
    let found = placement.documents().find(|one| !one.place.is_empty() && at_an_edge(&one.place));
    found.map(|document| document.row)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pad_token_with_another_role_is_kept_once() {
        let tokens = |is_bos, is_eos, ids: &[i64]| PadToken { id: 0, is_bos, is_eos }.tokens(ids);
        assert_eq!(tokens(false, false, &[0, 7, 0, 7, 0]), 1..4);
        assert_eq!(tokens(false, true, &[0, 7, 0]), 0..3);
        assert_eq!(tokens(false, true, &[0, 0, 7, 0, 0, 0]), 2..4);
        assert_eq!(tokens(true, true, &[0, 0, 7, 0, 0, 0]), 1..4);
        assert_eq!(tokens(false, false, &[0, 0]), 0..0);
    }

    #[test]
    fn a_run_is_reported_before_an_earlier_single_pad_id() {
        let (ids, placement) = ([7, 7, 0, 7, 0, 0], Placement::stacked("ids", 2, 3).unwrap());
        assert_eq!(attended(&placement, |at| ids[at] == 0, |_| true), Some((1, true)));
        assert_eq!(attended(&placement, |at| ids[at] == 0, |at| at < 4), Some((0, false)));
    }
}
