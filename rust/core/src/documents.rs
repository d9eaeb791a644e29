//! Finds the documents in a row, and cuts them short.

use std::ops::Range;

use crate::columns::SEQ_LENGTHS;
use crate::error::try_push;
use crate::placement::{Piece, Side};
use crate::simd::vectorized;
use crate::{Error, Result};

/// What a row's own columns say of its tokens. `attention` and `positions` are as long as the row.
#[derive(Clone, Copy, Default)]
pub struct Marks<'a> {
    pub attention: Option<&'a [i64]>,
    pub lengths: Option<&'a [i64]>,
    pub positions: Option<&'a [i64]>,
}

/// Adds the pieces of a row's documents, without the positions that its mask hides. A document
/// starts wherever the lengths, the positions or a mask that numbers the documents say so.
///
/// Returns the count of documents. A row with no token has none, but still adds an empty piece.
pub fn split(row: usize, length: usize, marks: Marks, pieces: &mut Vec<Piece>) -> Result<usize> {
    let mut runs = Vec::new();
    match marks.attention {
        Some(mask) => real_runs(mask).try_for_each(|run| try_push(&mut runs, run))?,
        None => runs.extend((length > 0).then_some(0..length)),
    }
    let mut starts = Vec::new();
    if let Some(lengths) = marks.lengths {
        start_by_lengths(lengths, length, &runs, &mut starts).map_err(|error| match error {
            Error::Batch(found) => {
                let problem = format!("{found}; give the length of each document in the row");
                Error::cell(row, SEQ_LENGTHS, problem)
            }
            other => other,
        })?;
    }
    if let Some(positions) = marks.positions {
        start_between(&runs, &mut starts, |before, at| positions[at] <= positions[before])?;
    }
    if let Some(mask) = marks.attention.filter(|mask| numbers_documents(mask)) {
        start_between(&runs, &mut starts, |before, at| mask[at] != mask[before])?;
    }

    let (mut starts, mut count) = (starts.into_iter().peekable(), 0);
    for mut run in runs {
        while !run.is_empty() {
            let mut continues = count > 0;
            while starts.next_if(|&start| start <= run.start).is_some() {
                continues = false;
            }
            let end = starts.peek().map_or(run.end, |&start| start.min(run.end));
            try_push(pieces, Piece { continues, ..Piece::new(row, run.start..end) })?;
            count += usize::from(!continues);
            run.start = end;
        }
    }
    if count == 0 {
        try_push(pieces, Piece::new(row, 0..0))?;
    }
    Ok(count)
}

/// Whether an attention mask is like `[1, 1, 1, 2, 2, 0]`, and not one of flags.
pub fn numbers_documents<T: Copy + Into<i64>>(mask: &[T]) -> bool {
    vectorized(
        #[inline(always)]
        || mask.iter().fold(false, |any, &flag| any | (flag.into() > 1)),
    )
}

/// Starts a document between each two neighbouring real tokens of which `is_boundary` holds.
fn start_between(
    runs: &[Range<usize>],
    starts: &mut Vec<usize>,
    is_boundary: impl Fn(usize, usize) -> bool,
) -> Result<()> {
    let real = runs.iter().flat_map(Clone::clone);
    for (before, at) in real.clone().zip(real.skip(1)) {
        if is_boundary(before, at) {
            try_push(starts, at)?;
        }
    }
    starts.sort_unstable();
    Ok(())
}

/// In a row that came padded, the lengths may count the padding or leave it out.
fn start_by_lengths(
    lengths: &[i64],
    row_length: usize,
    runs: &[Range<usize>],
    starts: &mut Vec<usize>,
) -> Result<()> {
    if let Some(length) = lengths.iter().find(|&&length| length < 0) {
        return Err(Error::Batch(format!("a length of {length}")));
    }
    let lengths = lengths.iter().map(|&length| usize::try_from(length).unwrap_or(usize::MAX));
    let sum = lengths.clone().fold(0, usize::saturating_add);
    let whole = 0..row_length;
    let counted = if sum == row_length { std::slice::from_ref(&whole) } else { runs };
    if sum != counted.iter().map(ExactSizeIterator::len).sum() {
        return Err(Error::Batch(format!(
            "lengths that add up to {sum}, for {row_length} input_ids"
        )));
    }
    let mut positions = counted.iter().flat_map(Clone::clone);
    for length in lengths.filter(|&length| length > 0) {
        try_push(starts, positions.nth(length - 1).map_or(row_length, |last| last + 1))?;
    }
    Ok(())
}

/// The runs of a mask that are not zero.
pub fn real_runs(mask: &[i64]) -> impl Iterator<Item = Range<usize>> {
    let is_full = vectorized(
        #[inline(always)]
        || mask.iter().fold(true, |all, &flag| all & (flag != 0)),
    );
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + mask[end..].iter().position(|&flag| flag != 0)?;
        let gap = if is_full { None } else { mask[start..].iter().position(|&flag| flag == 0) };
        end = gap.map_or(mask.len(), |gap| start + gap);
        Some(start..end)
    })
}

/// The length to truncate to, and the side that loses items.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub limit: usize,
    pub side: Side,
}

impl Cut {
    /// The positions that are kept of a row whose tokens lie at `real`.
    ///
    /// A row that came padded loses its padding before any token.
    pub fn kept(self, length: usize, real: &Range<usize>) -> Range<usize> {
        let Some(excess) = length.checked_sub(self.limit) else { return 0..length };
        let start = match self.side {
            Side::Right => real.start.min(excess),
            Side::Left => real.end.saturating_sub(self.limit),
        };
        start..start + self.limit
    }

    /// Truncates each document.
    pub fn apply(self, pieces: &mut [Piece]) {
        narrow(pieces, |_, length| self.kept(length, &(0..length)));
    }
}

/// Leaves each document the items that `kept` gives for its pieces and its length.
pub fn narrow(pieces: &mut [Piece], kept: impl Fn(&[Piece], usize) -> Range<usize>) {
    for document in pieces.chunk_by_mut(|_, next| next.continues) {
        let kept = kept(document, document.iter().map(|piece| piece.take.len()).sum());
        let mut before = 0;
        for Piece { take, .. } in document {
            let (start, length) = (take.start, take.len());
            let in_row = |at: usize| start + at.saturating_sub(before).min(length);
            *take = in_row(kept.start)..in_row(kept.end);
            before += length;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces_of(length: usize, marks: Marks) -> Vec<(Range<usize>, bool)> {
        let mut pieces = Vec::new();
        split(0, length, marks, &mut pieces).unwrap();
        pieces.into_iter().map(|piece| (piece.take, piece.continues)).collect()
    }

    #[test]
    fn a_gap_in_the_positions_is_no_restart() {
        let marks = Marks { positions: Some(&[7, 8, 0, 0, 1, 5]), ..Marks::default() };
        assert_eq!(pieces_of(6, marks), [(0..2, false), (2..3, false), (3..6, false)]);
    }

    #[test]
    fn lengths_may_count_the_padding_or_leave_it_out() {
        for lengths in [[4, 2], [2, 2]] {
            let attention = Some(&[1, 0, 1, 0, 1, 1][..]);
            let marks = Marks { attention, lengths: Some(&lengths), positions: None };
            assert_eq!(pieces_of(6, marks), [(0..1, false), (2..3, true), (4..6, false)]);
        }
    }

    #[test]
    fn truncation_takes_padding_before_tokens() {
        let kept = |real, limit, side| Cut { limit, side }.kept(6, &real);
        assert_eq!(kept(0..6, 4, Side::Right), 0..4);
        assert_eq!(kept(0..6, 4, Side::Left), 2..6);
        assert_eq!(kept(4..6, 3, Side::Right), 3..6);
        assert_eq!(kept(0..2, 3, Side::Left), 0..3);
    }

    #[test]
    fn truncation_reaches_across_a_documents_pieces() {
        let mut pieces = [Piece::new(0, 0..3), Piece { continues: true, ..Piece::new(0, 5..7) }];
        Cut { limit: 3, side: Side::Left }.apply(&mut pieces);
        assert_eq!(pieces.map(|piece| piece.take), [2..3, 5..7]);
    }
}
