//! Cuts rows of any length into pieces that fit, and lines the pieces up in packs.

use super::{Interrupt, Plan, check_row_count};
use crate::Result;
use crate::error::try_vec;

/// What becomes of a row that doesn't fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// It loses the tokens beyond the capacity.
    Truncate,
    /// It is split into full packs and a remainder.
    Split,
    /// Rows stay in order, and one that overflows a pack continues in the next.
    Wrap,
}

/// Piece `i` is `lengths[i]` tokens of the row `rows[i]`, from its token `starts[i]` on.
/// Pack `p` holds the pieces `offsets[p]..offsets[p + 1]`. An empty row has no piece.
#[derive(Debug, PartialEq, Eq)]
pub struct Pieces {
    pub rows: Vec<u32>,
    pub starts: Vec<u64>,
    pub lengths: Vec<u32>,
    pub offsets: Vec<u32>,
}

impl Pieces {
    /// `capacity` is from 1 to 2^31 - 1.
    pub fn new(
        row_lengths: &[u64],
        capacity: u32,
        strategy: Strategy,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        check_row_count(row_lengths.len() as u64)?;
        let most_pieces = row_lengths.iter().map(|length| match strategy {
            Strategy::Truncate => 1,
            Strategy::Split => length.div_ceil(capacity.into()),
            Strategy::Wrap => length.div_ceil(capacity.into()).saturating_add(1),
        });
        let most_pieces = check_row_count(most_pieces.fold(0, u64::saturating_add))?;
        let mut pieces = Self {
            rows: try_vec(most_pieces)?,
            starts: try_vec(most_pieces)?,
            lengths: try_vec(most_pieces)?,
            offsets: Vec::new(),
        };
        match strategy {
            Strategy::Wrap => pieces.wrap(row_lengths, capacity, interrupt)?,
            Strategy::Truncate => pieces.fit(row_lengths, capacity.into(), capacity, interrupt)?,
            Strategy::Split => pieces.fit(row_lengths, u64::MAX, capacity, interrupt)?,
        }
        Ok(pieces)
    }

    /// Splits the first `kept` tokens of each row, and plans the packs.
    fn fit(
        &mut self,
        row_lengths: &[u64],
        kept: u64,
        capacity: u32,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        for (&length, row) in row_lengths.iter().zip(0..=u32::MAX) {
            let (mut start, end) = (0, length.min(kept));
            while start < end {
                interrupt.count(1)?;
                start += u64::from(self.push(row, start, end, capacity));
            }
        }
        let plan = Plan::new(&self.lengths, capacity, interrupt)?;
        self.rows = reordered(&self.rows, &plan.indices, interrupt)?;
        self.starts = reordered(&self.starts, &plan.indices, interrupt)?;
        self.lengths = reordered(&self.lengths, &plan.indices, interrupt)?;
        self.offsets = plan.offsets;
        Ok(())
    }

    fn wrap(
        &mut self,
        row_lengths: &[u64],
        capacity: u32,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.offsets = try_vec(self.rows.capacity() + 1)?;
        let (mut room, mut count) = (0, 0);
        for (&end, row) in row_lengths.iter().zip(0..=u32::MAX) {
            let mut start = 0;
            while start < end {
                interrupt.count(1)?;
                if room == 0 {
                    self.offsets.push(count);
                    room = capacity;
                }
                let length = self.push(row, start, end, room);
                start += u64::from(length);
                room -= length;
                count += 1;
            }
        }
        self.offsets.push(count);
        Ok(())
    }

    /// Adds as much of the tokens `start..end` of a row as `room` allows, and returns how many.
    fn push(&mut self, row: u32, start: u64, end: u64, room: u32) -> u32 {
        let length = u32::try_from(end - start).map_or(room, |rest| rest.min(room));
        self.rows.push(row);
        self.starts.push(start);
        self.lengths.push(length);
        length
    }
}

fn reordered<T: Copy>(values: &[T], order: &[u32], interrupt: &mut Interrupt) -> Result<Vec<T>> {
    let mut reordered = try_vec(order.len())?;
    interrupt
        .in_blocks(order, |block| reordered.extend(block.iter().map(|&at| values[at as usize])))?;
    Ok(reordered)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn cut(lengths: &[u64], capacity: u32, strategy: Strategy) -> Result<Pieces> {
        Pieces::new(lengths, capacity, strategy, &mut Interrupt::new(&mut || false))
    }

    #[test]
    fn wrapping_continues_a_row_in_the_next_pack() {
        let expected = Pieces {
            rows: vec![0, 2, 2, 2],
            starts: vec![0, 0, 1, 5],
            lengths: vec![3, 1, 4, 1],
            offsets: vec![0, 2, 3, 4],
        };
        assert_eq!(cut(&[3, 0, 6], 4, Strategy::Wrap), Ok(expected));
    }

    #[test]
    fn too_many_pieces_are_refused_before_they_are_made() {
        let rows = 1 << 40;
        assert_eq!(cut(&[rows], 1, Strategy::Split), Err(Error::TooManyRows { rows }));
    }
}
