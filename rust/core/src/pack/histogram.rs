//! Groups rows by length.

use super::Interrupt;
use super::interrupt::STEPS_BETWEEN_ASKS;
use crate::Result;
use crate::error::{try_collect, try_push, try_vec, try_zeros};

/// All the rows of one length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub length: u32,
    pub rows: u32,
}

pub struct Histogram {
    /// The lengths that occur, shortest first.
    pub classes: Vec<Class>,
    pub queues: Queues,
}

/// The rows of each class in ascending order, one class after another.
pub struct Queues {
    rows: Vec<u32>,
    /// Where the first row that is left of each class is.
    heads: Vec<u32>,
}

impl Queues {
    /// Takes the first row of a class, which must have one left.
    #[inline]
    pub fn pop(&mut self, class: usize) -> u32 {
        let head = &mut self.heads[class];
        let at = *head as usize;
        *head += 1;
        fetch_line_after(&self.rows, at);
        self.rows[at]
    }
}

/// Each class moves through its own stretch of `rows`, and the CPU can't follow thousands of them.
#[inline(always)]
fn fetch_line_after(rows: &[u32], at: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V1::try_new() {
        let next = rows.as_ptr().wrapping_add(at + 16);
        simd.sse._mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(next.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (rows, at);
}

impl Histogram {
    /// There must be fewer than 2^32 lengths.
    pub fn new(lengths: &[u32], interrupt: &mut Interrupt) -> Result<Self> {
        let longest = lengths.iter().copied().max().unwrap_or(0) as usize;
        // A table with a slot for every length is faster, but must not outgrow the rows.
        if longest / 2 <= lengths.len() {
            Self::by_counting(lengths, longest, interrupt)
        } else {
            Self::by_sorting(lengths, interrupt)
        }
    }

    fn by_counting(lengths: &[u32], longest: usize, interrupt: &mut Interrupt) -> Result<Self> {
        let mut slots = try_zeros::<u32>(longest + 1)?;
        interrupt.in_blocks(lengths, |block| {
            for &length in block {
                slots[length as usize] += 1;
            }
        })?;
        // Each count becomes the place of the next row of that length.
        let (mut classes, mut start) = (Vec::new(), 0);
        for (slot, length) in slots.iter_mut().zip(0..).filter(|(slot, _)| **slot > 0) {
            interrupt.count(1)?;
            let rows = std::mem::replace(slot, start);
            start += rows;
            try_push(&mut classes, Class { length, rows })?;
        }
        let (mut rows, mut first) = (try_zeros(lengths.len())?, 0);
        interrupt.in_blocks(lengths, |block| {
            let (slots, rows, mut row) = (&mut slots[..], &mut rows[..], first);
            for &length in block {
                let slot = &mut slots[length as usize];
                fetch_line_after(rows, *slot as usize);
                rows[*slot as usize] = row;
                *slot += 1;
                row += 1;
            }
            first = row;
        })?;
        Self::of_sorted(classes, rows)
    }

    fn by_sorting(lengths: &[u32], interrupt: &mut Interrupt) -> Result<Self> {
        let mut pairs = try_vec(lengths.len())?;
        pairs.extend(lengths.iter().copied().zip(0..=u32::MAX));
        sort(&mut pairs, interrupt)?;
        let mut classes = Vec::new();
        for class in pairs.chunk_by(|a, b| a.0 == b.0) {
            interrupt.count(class.len())?;
            let rows = u32::try_from(class.len()).expect("the row count was checked");
            try_push(&mut classes, Class { length: class[0].0, rows })?;
        }
        Self::of_sorted(classes, try_collect(pairs.iter().map(|&(_, row)| row))?)
    }

    fn of_sorted(classes: Vec<Class>, rows: Vec<u32>) -> Result<Self> {
        let mut end = 0;
        let heads = try_collect(classes.iter().map(|class| {
            end += class.rows;
            end - class.rows
        }))?;
        Ok(Self { classes, queues: Queues { rows, heads } })
    }
}

/// Sorts a long slice by halves, since one call of the standard sort can't be interrupted.
fn sort(pairs: &mut [(u32, u32)], interrupt: &mut Interrupt) -> Result<()> {
    let key = |&(length, row): &(u32, u32)| u64::from(length) << 32 | u64::from(row);
    interrupt.count(pairs.len())?;
    if pairs.len() <= STEPS_BETWEEN_ASKS {
        pairs.sort_unstable_by_key(key);
        return Ok(());
    }
    let (low, _, high) = pairs.select_nth_unstable_by_key(pairs.len() / 2, key);
    sort(low, interrupt)?;
    sort(high, interrupt)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counting_and_sorting_agree() {
        let lengths = [5, 0, 2, 5, 2, 5];
        let expected = [(0, 1), (2, 2), (5, 3)].map(|(length, rows)| Class { length, rows });
        for histogram in [
            Histogram::by_counting(&lengths, 5, &mut Interrupt::new(&mut || false)),
            Histogram::by_sorting(&lengths, &mut Interrupt::new(&mut || false)),
        ] {
            let Histogram { classes, mut queues } = histogram.unwrap();
            assert_eq!(classes, expected);
            assert_eq!([0, 1, 1, 2, 2, 2].map(|class| queues.pop(class)), [1, 2, 4, 0, 3, 5]);
        }
    }
}
