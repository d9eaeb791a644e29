//! Which piece of which row lies where in a batch. Padding, joining and stacking all make one.
//!
//! A batch has *lines* of one *width*. Positions count through all the lines, from the first.

use std::ops::Range;

use crate::error::{try_collect, try_push, try_vec};
use crate::shape::check_size;
use crate::simd::fill;
use crate::width::Width;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
}

/// The items `take` of a row, which lie at position `at`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub row: usize,
    pub take: Range<usize>,
    pub at: usize,
    /// Whether it belongs to the same document as the piece before it.
    pub continues: bool,
}

impl Piece {
    /// A document of one piece, which has no place yet.
    #[inline]
    pub fn new(row: usize, take: Range<usize>) -> Self {
        Self { row, take, at: 0, continues: false }
    }

    #[inline]
    pub fn place(&self) -> Range<usize> {
        self.at..self.at + self.take.len()
    }
}

/// What a model must see by itself: a row, or one of the rows that were joined into a pack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    pub row: usize,
    /// How many of the row's items come before the document, kept or not.
    pub offset: usize,
    pub place: Range<usize>,
}

/// Which documents share a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lines {
    PerDocument,
    PerRow,
    /// Whole rows, in order, for as long as they fit this capacity.
    Filled(usize),
    One,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// The first row on it.
    pub row: usize,
    /// How many of its positions are not padding.
    pub length: usize,
    pieces: usize,
}

#[derive(Clone, Debug)]
pub struct Placement {
    width: usize,
    lines: Vec<Line>,
    /// In order and apart. What lies between them is padding.
    pieces: Vec<Piece>,
}

impl Placement {
    /// Lays `pieces` out in their order, and pads each line on `side`. Errors name `column`.
    pub fn new(
        column: &str,
        mut pieces: Vec<Piece>,
        sharing: Lines,
        width: &Width,
        side: Side,
    ) -> Result<Self> {
        let lines = break_lines(&pieces, sharing)?;
        let width = match width.of(column, lines.iter().map(|line| line.length)) {
            Err(Error::Cell { row: line, column, problem }) => {
                return Err(Error::Cell { row: lines[line].row, column, problem });
            }
            other => other?,
        };
        check_size(column, &[lines.len(), width])?;
        let mut rest = pieces.iter_mut();
        for (number, line) in lines.iter().enumerate() {
            let mut at = number * width + if side == Side::Left { width - line.length } else { 0 };
            for piece in rest.by_ref().take(line.pieces) {
                piece.at = at;
                at += piece.take.len();
            }
        }
        Ok(Self { width, lines, pieces })
    }

    /// A line for each row, with all its items.
    pub fn padded(
        column: &str,
        lengths: impl ExactSizeIterator<Item = usize>,
        width: &Width,
        side: Side,
    ) -> Result<Self> {
        let pieces = lengths.enumerate().map(|(row, length)| Piece::new(row, 0..length));
        Self::new(column, try_collect(pieces)?, Lines::PerDocument, width, side)
    }

    /// Rows that all have one length.
    pub fn stacked(column: &str, rows: usize, length: usize) -> Result<Self> {
        Self::padded(column, std::iter::repeat_n(length, rows), &Width::LONGEST, Side::Right)
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.width
    }

    /// The count of lines, and the width.
    #[inline]
    pub fn dims(&self) -> [usize; 2] {
        [self.lines.len(), self.width]
    }

    #[inline]
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The first line that has padding.
    pub fn short_line(&self) -> Option<&Line> {
        self.lines.iter().find(|line| line.length < self.width)
    }

    /// An empty row counts as a document, so that those after it keep their numbers.
    #[inline]
    pub fn documents(&self) -> impl Iterator<Item = Document> + Clone {
        self.pieces.chunk_by(|_, next| next.continues).map(|pieces| {
            let (first, last) = (&pieces[0], &pieces[pieces.len() - 1]);
            Document { row: first.row, offset: first.take.start, place: first.at..last.place().end }
        })
    }

    /// Writes every element of a column once. `copy` gets each piece's number and its slots, of
    /// which there are `item_size` for each item.
    #[inline(always)]
    pub fn write<T: Copy, E>(
        &self,
        out: &mut [T],
        item_size: usize,
        pad: T,
        mut copy: impl FnMut(usize, &Piece, &mut [T]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let mut written = 0;
        for (nth, piece) in self.pieces.iter().enumerate() {
            let (start, end) = (piece.at * item_size, piece.place().end * item_size);
            fill(&mut out[written..start], pad);
            copy(nth, piece, &mut out[start..end])?;
            written = end;
        }
        fill(&mut out[written..], pad);
        Ok(())
    }

    /// As [`Self::write`], but neighbouring pieces of one row, such as the documents of a pack, are
    /// given to `copy` as one. `copy` also gets the piece that comes next.
    #[inline(always)]
    pub fn write_runs<T: Copy, E>(
        &self,
        out: &mut [T],
        item_size: usize,
        pad: T,
        mut copy: impl FnMut(&Piece, Option<&Piece>, &mut [T]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let adjoin = |piece: &Piece, next: &Piece| {
            next.row == piece.row
                && next.take.start == piece.take.end
                && next.at == piece.place().end
        };
        let (mut written, mut passed) = (0, 0);
        for pieces in self.pieces.chunk_by(adjoin) {
            let take = pieces[0].take.start..pieces[pieces.len() - 1].take.end;
            let run = Piece { take, ..pieces[0] };
            let (start, end) = (run.at * item_size, run.place().end * item_size);
            passed += pieces.len();
            fill(&mut out[written..start], pad);
            copy(&run, self.pieces.get(passed), &mut out[start..end])?;
            written = end;
        }
        fill(&mut out[written..], pad);
        Ok(())
    }

    /// Writes `value_of` each piece's number over the piece, and `pad` elsewhere.
    pub fn paint<T: Copy>(&self, out: &mut [T], pad: T, value_of: impl Fn(usize) -> T) {
        let Ok(()) = self.write(out, 1, pad, |nth, _, slots| {
            fill(slots, value_of(nth));
            Ok::<_, std::convert::Infallible>(())
        });
    }

    /// Overwrites the padding, and leaves the pieces as they are.
    pub fn fill_padding<T: Copy>(&self, out: &mut [T], pad: T) {
        let Ok(()) = self.write(out, 1, pad, |_, _, _| Ok::<_, std::convert::Infallible>(()));
    }

    /// The same places, for a column that has values for some positions of a row only.
    /// `covered` gives a row's runs of such positions, in order.
    pub fn for_parts<E: From<Error>>(
        &self,
        mut covered: impl FnMut(usize) -> std::result::Result<Vec<Range<usize>>, E>,
    ) -> std::result::Result<Self, E> {
        let mut pieces = try_vec(self.pieces.len())?;
        for row in self.pieces.chunk_by(|a, b| a.row == b.row) {
            let runs = covered(row[0].row)?;
            // The runs that end before the present piece, and the count of their values.
            let (mut passed, mut values) = (0, 0);
            for piece in row {
                while let Some(run) = runs.get(passed).filter(|run| run.end <= piece.take.start) {
                    (passed, values) = (passed + 1, values + run.len());
                }
                let mut first = values;
                for run in runs[passed..].iter().take_while(|run| run.start < piece.take.end) {
                    let (start, end) =
                        (run.start.max(piece.take.start), run.end.min(piece.take.end));
                    let take = first + start - run.start..first + end - run.start;
                    let at = piece.at + start - piece.take.start;
                    try_push(&mut pieces, Piece { at, ..Piece::new(piece.row, take) })?;
                    first += run.len();
                }
            }
        }
        self.with_pieces(pieces).map_err(E::from)
    }

    /// The same lines, in which each document has only the positions that `kept` leaves it.
    pub fn narrowed(&self, kept: impl Fn(Range<usize>) -> Range<usize>) -> Result<Self> {
        let mut pieces = try_vec(self.pieces.len())?;
        for Document { row, offset, place } in self.documents() {
            let (start, kept) = (place.start, kept(place));
            let take = offset + kept.start - start..offset + kept.end - start;
            pieces.push(Piece { at: kept.start, ..Piece::new(row, take) });
        }
        self.with_pieces(pieces)
    }

    fn with_pieces(&self, pieces: Vec<Piece>) -> Result<Self> {
        Ok(Self { width: self.width, lines: try_collect(self.lines.iter().cloned())?, pieces })
    }
}

fn break_lines(pieces: &[Piece], sharing: Lines) -> Result<Vec<Line>> {
    let mut lines: Vec<Line> = try_vec(if sharing == Lines::One { 1 } else { pieces.len() })?;
    let stay_together = |piece: &Piece, next: &Piece| match sharing {
        Lines::PerDocument => next.continues,
        Lines::PerRow | Lines::Filled(_) => piece.row == next.row,
        Lines::One => true,
    };
    for group in pieces.chunk_by(stay_together) {
        let length = group.iter().map(|piece| piece.take.len()).fold(0, usize::saturating_add);
        match (sharing, lines.last_mut()) {
            (Lines::Filled(capacity), Some(line))
                if line.length.saturating_add(length) <= capacity =>
            {
                line.length += length;
                line.pieces += group.len();
            }
            _ => lines.push(Line { row: group[0].row, length, pieces: group.len() }),
        }
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::width::Padding;

    /// Row 0 has two documents, the second in two pieces. Row 1 is empty.
    fn placed(sharing: Lines, padding: Padding, side: Side) -> Result<Placement> {
        let hole = Piece { continues: true, ..Piece::new(0, 4..5) };
        let pieces = [(0, 0..2), (0, 2..3), (1, 0..0), (2, 0..1), (3, 0..3)];
        let mut pieces: Vec<_> = pieces.map(|(row, take)| Piece::new(row, take)).into();
        pieces.insert(2, hole);
        Placement::new("ids", pieces, sharing, &Width { padding, multiple_of: 1 }, side)
    }

    /// Each item as ten times its row plus its position in the row, and padding as -1.
    fn drawn(placement: &Placement) -> Vec<Vec<i64>> {
        let [lines, width] = placement.dims();
        let mut out = vec![77; lines * width];
        let copied = placement.write(&mut out, 1, -1, |_, piece, slots| {
            for (slot, at) in slots.iter_mut().zip(piece.take.clone()) {
                *slot = i64::try_from(10 * piece.row + at)?;
            }
            Ok::<_, std::num::TryFromIntError>(())
        });
        copied.unwrap();
        out.chunks(width).map(Vec::from).collect()
    }

    #[test]
    fn each_way_of_sharing_lines_keeps_the_order() {
        let lines = |sharing, padding| drawn(&placed(sharing, padding, Side::Right).unwrap());
        assert_eq!(lines(Lines::One, Padding::Longest), [[0, 1, 2, 4, 20, 30, 31, 32]]);
        assert_eq!(
            lines(Lines::Filled(5), Padding::Capacity(5)),
            [[0, 1, 2, 4, 20], [30, 31, 32, -1, -1]]
        );
        assert_eq!(
            lines(Lines::PerRow, Padding::Longest),
            [[0, 1, 2, 4], [-1; 4], [20, -1, -1, -1], [30, 31, 32, -1]]
        );
        assert_eq!(
            drawn(&placed(Lines::PerDocument, Padding::Longest, Side::Left).unwrap()),
            [[-1, 0, 1], [-1, 2, 4], [-1; 3], [-1, -1, 20], [30, 31, 32]]
        );
    }

    #[test]
    fn a_document_spans_its_pieces_and_an_empty_row_keeps_its_number() {
        let placement = placed(Lines::One, Padding::Longest, Side::Right).unwrap();
        let found: Vec<_> = placement.documents().map(|one| (one.row, one.place)).collect();
        assert_eq!(found, [(0, 0..2), (0, 2..4), (1, 4..4), (2, 4..5), (3, 5..8)]);
    }

    #[test]
    fn a_line_that_is_too_long_is_blamed_on_its_row() {
        let error = placed(Lines::PerDocument, Padding::To(2), Side::Right).unwrap_err();
        assert!(matches!(error, Error::Cell { row: 3, .. }), "{error}");
    }

    #[test]
    fn values_for_some_positions_land_beside_them() {
        let whole = placed(Lines::One, Padding::Longest, Side::Right).unwrap();
        let covered = |row| Ok::<_, Error>(if row == 0 { vec![1..3, 4..5] } else { vec![] });
        assert_eq!(drawn(&whole.for_parts(covered).unwrap()), [[-1, 0, 1, 2, -1, -1, -1, -1]]);
    }
}
