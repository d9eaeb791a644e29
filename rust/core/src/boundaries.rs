//! The columns that tell a model where one document ends and the next begins.

use std::ops::Range;

use crate::Result;
use crate::element::{Element, Scalar};
use crate::error::try_vec;
use crate::placement::Placement;
use crate::simd::fill;

/// A document, or the padding at the end of a line. None is empty.
struct Segment {
    place: Range<usize>,
    is_padding: bool,
}

/// The segments of a batch, which cover every position in order.
pub struct Boundaries {
    width: usize,
    segments: Vec<Segment>,
}

impl Boundaries {
    pub fn new(placement: &Placement) -> Result<Self> {
        let [lines, width] = placement.dims();
        let mut segments = try_vec(placement.pieces().len() + 2 * lines)?;
        let documents = placement.documents().map(|one| one.place).filter(|one| !one.is_empty());
        let mut covered = 0;
        for place in documents.map(Some).chain([None]) {
            let start = place.as_ref().map_or(lines * width, |place| place.start);
            while covered < start {
                let end = start.min((covered + 1).next_multiple_of(width));
                segments.push(Segment { place: covered..end, is_padding: true });
                covered = end;
            }
            covered = place.as_ref().map_or(start, |place| place.end);
            segments.extend(place.map(|place| Segment { place, is_padding: false }));
        }
        Ok(Self { width, segments })
    }

    /// The start of each segment, then the size of the batch.
    pub fn offsets(&self) -> impl Iterator<Item = usize> + Clone {
        [0].into_iter().chain(self.segments.iter().map(|segment| segment.place.end))
    }

    /// The length of the longest document or stretch of padding.
    pub fn longest(&self) -> usize {
        self.segments.iter().map(|segment| segment.place.len()).max().unwrap_or(0)
    }

    /// Counts each segment's positions from `first`. The caller has checked that `T` holds them.
    pub fn positions<T: Element>(&self, out: &mut [T], first: i64) {
        let places = self.segments.iter().map(|segment| segment.place.clone());
        let Some(longest) = places.clone().max_by_key(Range::len) else { return };
        for (slot, position) in out[longest.clone()].iter_mut().zip(first..) {
            *slot = T::from_scalar(Scalar::Int(position)).unwrap_or(T::zeroed());
        }
        for place in places.filter(|place| *place != longest) {
            out.copy_within(longest.start..longest.start + place.len(), place.start);
        }
    }

    /// Stops the padding's count at the last position that a document has.
    ///
    /// A count through all the padding could pass the end of the model's table of positions. And
    /// flash attention starts a sequence at every first position, so the count must rise once.
    pub fn cap_padding<T: Copy>(&self, positions: &mut [T]) {
        let (padding, documents) = (self.places(true), self.places(false));
        let counted = documents.map(|place| place.len()).max().unwrap_or(0).max(2);
        for place in padding.filter(|place| place.len() > counted) {
            let last = positions[place.start + counted - 1];
            fill(&mut positions[place.start + counted..place.end], last);
        }
    }

    fn places(&self, is_padding: bool) -> impl Iterator<Item = Range<usize>> {
        let chosen = self.segments.iter().filter(move |segment| segment.is_padding == is_padding);
        chosen.map(|segment| segment.place.clone())
    }

    /// Gives each position the number of its segment.
    pub fn numbers(&self, out: &mut [i32]) {
        for (segment, number) in self.segments.iter().zip(0..) {
            fill(&mut out[segment.place.clone()], number);
        }
    }

    /// Numbers the documents of each line from 1. Padding is 0.
    pub fn segment_ids(&self, out: &mut [i32]) {
        let mut number = 0;
        for Segment { place, is_padding } in &self.segments {
            number =
                i32::from(!is_padding) + if place.start % self.width == 0 { 0 } else { number };
            fill(&mut out[place.clone()], if *is_padding { 0 } else { number });
        }
    }

    /// An additive mask of shape (lines, width, width), in which a token sees only its own segment.
    ///
    /// Padding sees itself, since a softmax over nothing is NaN. `hidden` should be the least finite
    /// number and not minus infinity, which some models multiply by zero.
    pub fn block_mask<T: Element>(&self, out: &mut [T], is_causal: bool, hidden: T) {
        let width = self.width;
        for Segment { place, .. } in &self.segments {
            let start = place.start % width;
            let queries = out[place.start * width..place.end * width].chunks_exact_mut(width);
            for (nth, keys) in queries.enumerate() {
                let end = start + if is_causal { nth + 1 } else { place.len() };
                fill(&mut keys[..start], hidden);
                fill(&mut keys[start..end], T::zeroed());
                fill(&mut keys[end..], hidden);
            }
        }
    }
}

/// The model shifts labels by one, so a document's first token would be predicted from the one
/// before it.
pub fn hide_first_tokens<T: Copy>(placement: &Placement, labels: &mut [T], separator: T) {
    for document in placement.documents().filter(|document| !document.place.is_empty()) {
        labels[document.place.start] = separator;
    }
}

/// The same for labels that are shifted already: in a pack, a document's last one must not be the
/// next document's first token, which `is_id_at` tells of a label and a position.
pub fn hide_next_documents<T: Copy>(
    placement: &Placement,
    shifted: &mut [T],
    ignore: T,
    is_id_at: impl Fn(T, usize) -> bool,
) {
    let documents = placement.documents().filter(|document| !document.place.is_empty());
    for (before, next) in documents.clone().zip(documents.skip(1)) {
        let last = &mut shifted[before.place.end - 1];
        if before.row == next.row && is_id_at(*last, next.place.start) {
            *last = ignore;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::{Lines, Piece, Side};
    use crate::width::{Padding, Width};

    fn filled(lengths: &[usize], capacity: usize) -> Boundaries {
        let pieces = lengths.iter().enumerate().map(|(row, &n)| Piece::new(row, 0..n)).collect();
        let width = Width { padding: Padding::Capacity(capacity), multiple_of: 1 };
        let placement = Placement::new("ids", pieces, Lines::Filled(capacity), &width, Side::Right);
        Boundaries::new(&placement.unwrap()).unwrap()
    }

    #[test]
    fn padding_counts_once_and_no_further_than_a_document() {
        for (lengths, expected) in
            [(&[1, 0, 3][..], [2, 2, 3, 4, 2, 3, 4, 4, 4]), (&[1], [2, 2, 3, 3, 3, 3, 3, 3, 3])]
        {
            let (boundaries, mut out) = (filled(lengths, 9), [0_i64; 9]);
            boundaries.positions(&mut out, 2);
            boundaries.cap_padding(&mut out);
            assert_eq!(out, expected);
        }
    }

    #[test]
    fn segments_count_from_one_on_each_line() {
        let mut out = [9; 9];
        filled(&[1, 1, 3, 1, 2], 3).segment_ids(&mut out);
        assert_eq!(out, [1, 2, 0, 1, 1, 1, 1, 2, 2]);
    }
}
