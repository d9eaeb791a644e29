//! Decides, from shapes alone, where each cell goes in a padded batch.

use std::ops::Range;

use crate::shape::Shape;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
}

/// The items of a cell that are kept, and the position of the first in its row of the batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub take: Range<usize>,
    pub at: usize,
}

impl Piece {
    #[inline]
    pub fn new(take: Range<usize>, width: usize, padding: Side) -> Self {
        let at = if padding == Side::Left { width - take.len() } else { 0 };
        Self { take, at }
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.at + self.take.len()
    }

    /// The same placement, for a cell that has values for the positions `real` only.
    #[must_use]
    pub fn for_part(&self, real: &Range<usize>) -> Self {
        let start = self.take.start.clamp(real.start, real.end);
        let end = self.take.end.clamp(start, real.end);
        let at = self.at + start.clamp(self.take.start, self.take.end) - self.take.start;
        Self { take: start - real.start..end - real.start, at }
    }
}

/// The `limit` positions that truncation keeps of a longer row, whose tokens lie at `real`.
///
/// A row that came padded loses its padding before any token.
pub fn truncate(length: usize, real: &Range<usize>, limit: usize, cut: Side) -> Range<usize> {
    let start = match cut {
        Side::Right => real.start.min(length - limit),
        Side::Left => real.end.saturating_sub(limit),
    };
    start..start + limit
}

/// What a column's name and the options say about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Has one value for each token, or is wrong.
    Mask,
    /// Has one value for each token if it is as long as the ids.
    Known,
    /// The user gave a pad value.
    Named,
    /// The user said never to pad it.
    Fixed,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// Cut and padded with the ids.
    Along,
    /// Padded to its own longest row.
    Alone,
    Stacked,
    /// As long as the ids in rows of one length, which may be chance.
    Ambiguous,
}

/// How to treat a column, given the name and the lengths of the ids.
pub fn treatment(
    column: &str,
    role: Role,
    shapes: &[Shape],
    (main, lengths): (&str, &[usize]),
) -> Result<Treatment> {
    let stray = first_unaligned(shapes, lengths);
    let uneven = shapes.iter().position(|shape| *shape != shapes[0]);
    let (row, problem) = match (role, stray, uneven) {
        (Role::Mask | Role::Known | Role::Named, None, _) | (Role::Unknown, None, Some(_)) => {
            return Ok(Treatment::Along);
        }
        (Role::Mask, Some(row), _) => {
            (row, format!("{} for {} {main}; align them", shapes[row], lengths[row]))
        }
        (Role::Unknown, None, None) => return Ok(Treatment::Ambiguous),
        (_, _, None) => return Ok(Treatment::Stacked),
        (Role::Named, ..) => return Ok(Treatment::Alone),
        (Role::Fixed, _, Some(row)) => {
            let (found, first) = (shapes[row], shapes[0]);
            (row, format!("{found}, but row 0 has {first} and pad_values says never to pad it"))
        }
        (_, Some(row), Some(_)) => {
            let (found, length) = (shapes[row], lengths[row]);
            let advice = format!("pass pad_values={{'{column}': 0}} to pad it on its own");
            (row, format!("{found} for {length} {main}; align them, or {advice}"))
        }
    };
    Err(Error::cell(row, column, problem))
}

/// The first row whose cell does not have one item for each token.
pub fn first_unaligned(shapes: &[Shape], lengths: &[usize]) -> Option<usize> {
    shapes.iter().zip(lengths).position(|(shape, &n)| shape.depth() == 0 || shape.length() != n)
}

/// The shape of one item of a column that is to be padded, which all its cells must share.
pub fn item_shape(column: &str, shapes: &[Shape]) -> Result<Shape> {
    if shapes.iter().all(|shape| shape.depth() == 1) {
        return Ok(Shape::default());
    }
    let model = shapes.iter().position(|shape| shape.length() > 0).unwrap_or(0);
    let item = shapes.get(model).map(Shape::item).unwrap_or_default();
    for (row, shape) in shapes.iter().enumerate() {
        if shape.depth() == 0 {
            return Err(Error::cell(row, column, "a single value where a sequence should be"));
        }
        // An empty list says nothing of its items.
        if shape.length() > 0 && shape.item() != item {
            let other = shapes[model];
            let problem =
                format!("{shape}, but row {model} has {other}; only the first axis can be padded");
            return Err(Error::cell(row, column, problem));
        }
    }
    Ok(item)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_takes_padding_before_tokens() {
        assert_eq!(truncate(6, &(0..6), 4, Side::Right), 0..4);
        assert_eq!(truncate(6, &(0..6), 4, Side::Left), 2..6);
        assert_eq!(truncate(6, &(4..6), 3, Side::Right), 3..6);
        assert_eq!(truncate(6, &(0..2), 3, Side::Left), 0..3);
    }

    #[test]
    fn a_part_lands_beside_the_positions_that_it_covers() {
        let ranges = || (0..6).flat_map(|start| (start..6).map(move |end| start..end));
        for (take, real) in ranges().flat_map(|take| ranges().map(move |r| (take.clone(), r))) {
            let whole = Piece::new(take.clone(), 7, Side::Left);
            let part = whole.for_part(&real);
            let placed: Vec<_> = part.take.clone().map(|i| i + real.start).zip(part.at..).collect();
            let expected: Vec<_> = take.zip(whole.at..).filter(|(i, _)| real.contains(i)).collect();
            assert_eq!(placed, expected);
            assert!(part.end() <= 7);
        }
    }
}
