//! Chooses the better heuristic, and deals the rows into its patterns.

use super::Interrupt;
use super::best_fit::best_fit;
use super::histogram::{Histogram, Queues};
use super::interrupt::STEPS_BETWEEN_ASKS;
use super::least_slack::least_slack;
use super::patterns::{Pattern, Patterns};
use crate::error::{try_collect, try_vec};
use crate::{Error, Result};

/// Pack `i` holds the rows `indices[offsets[i]..offsets[i + 1]]`.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub indices: Vec<u32>,
    pub offsets: Vec<u32>,
    pub tokens: u64,
}

/// A row's length, if a pack of `capacity` can hold it.
#[inline]
pub fn check_length(row: usize, length: i64, capacity: u32) -> Result<u32> {
    let fitting = u32::try_from(length).ok().filter(|&length| length <= capacity);
    fitting.ok_or_else(|| bad_length(row, length, capacity))
}

#[cold]
fn bad_length(row: usize, length: i64, capacity: u32) -> Error {
    let problem = if length < 0 {
        "is negative; give each row's number of tokens".into()
    } else {
        format!("is above the capacity {capacity}; cut or split the row, or raise the capacity")
    };
    Error::Row { row, problem: format!("the length {length} {problem}") }
}

/// A number of rows, if one plan can hold them.
pub fn check_row_count(rows: u64) -> Result<usize> {
    u32::try_from(rows).map(|rows| rows as usize).map_err(|_| Error::TooManyRows { rows })
}

impl Plan {
    /// Places every row once, in no more packs than best-fit decreasing uses. Each pack has
    /// its longest row first.
    ///
    /// `capacity` is from 1 to 2^31 - 1, and the lengths have passed [`check_length`].
    pub fn new(lengths: &[u32], capacity: u32, interrupt: &mut Interrupt) -> Result<Self> {
        let row_count = check_row_count(lengths.len() as u64)?;
        let Histogram { classes, mut queues } = Histogram::new(lengths, interrupt)?;
        let empty_rows = classes.first().filter(|class| class.length == 0).map(|class| class.rows);
        let first_class = usize::from(empty_rows.is_some());
        let classes = &classes[first_class..];
        let tokens = classes.iter().map(|c| u64::from(c.length) * u64::from(c.rows)).sum::<u64>();

        let mut patterns = best_fit(classes, capacity, interrupt)?;
        // A second search isn't worth its time if it can't save one pack in a thousand.
        let packs = patterns.packs() as u64;
        if packs - tokens.div_ceil(capacity.into()) > packs / 1000 {
            let other = least_slack(classes, capacity, interrupt)?;
            patterns = std::cmp::min_by_key(patterns, other, Patterns::packs);
        }

        let mut plan =
            Self { indices: try_vec(row_count)?, offsets: try_vec(patterns.packs() + 2)?, tokens };
        plan.offsets.push(0);
        plan.deal(&patterns, &mut queues, first_class, interrupt)?;
        if let Some(rows) = empty_rows {
            // They join the last pack, or make the only one.
            plan.offsets.truncate(patterns.packs().max(1));
            plan.indices.extend((0..rows).map(|_| queues.pop(0)));
            plan.close_pack();
        }
        Ok(plan)
    }

    /// The heuristics find the packs of long rows first, and a dataset in that order would be a
    /// curriculum that nobody asked for. So the patterns take turns. Each class then gives up its
    /// rows at an even pace, which also keeps the packs near the order of the rows: a dataset on
    /// disk is read from front to back.
    fn deal(
        &mut self,
        patterns: &Patterns,
        queues: &mut Queues,
        first_class: usize,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (directory, packs) = (Directory::new(&patterns.patterns)?, patterns.packs());
        let mut order = scattered(packs);
        while self.offsets.len() <= packs {
            // First the rows' classes, for as many packs as the cache holds.
            let start = self.indices.len();
            for pack in order.by_ref() {
                let pattern = &patterns.patterns[directory.pattern_of(pack)];
                self.indices.extend_from_slice(&patterns.classes[pattern.rows.clone()]);
                self.close_pack();
                if self.indices.len() - start >= STEPS_BETWEEN_ASKS {
                    break;
                }
            }
            // In a loop of their own, the cache misses overlap.
            for block in self.indices[start..].chunks_mut(STEPS_BETWEEN_ASKS) {
                interrupt.count(block.len())?;
                for index in block {
                    *index = queues.pop(first_class + *index as usize);
                }
            }
        }
        Ok(())
    }

    fn close_pack(&mut self) {
        self.offsets.push(u32::try_from(self.indices.len()).expect("the row count was checked"));
    }
}

/// Finds a pack's pattern, if packs are numbered pattern after pattern.
struct Directory {
    /// The number after the last pack of each pattern.
    ends: Vec<usize>,
    /// The pattern of every `1 << shift`-th pack. There are more of these than patterns, so the
    /// way on from one is short on average.
    shortcuts: Vec<usize>,
    shift: u32,
}

impl Directory {
    fn new(patterns: &[Pattern]) -> Result<Self> {
        let mut packs = 0;
        let ends = try_collect(patterns.iter().map(|pattern| {
            packs += pattern.packs as usize;
            packs
        }))?;
        let shift = (packs / 4).checked_div(patterns.len()).unwrap_or(0).max(1).ilog2();
        let mut at = 0;
        let shortcuts = try_collect((0..packs).step_by(1 << shift).map(|pack| {
            while ends[at] <= pack {
                at += 1;
            }
            at
        }))?;
        Ok(Self { ends, shortcuts, shift })
    }

    fn pattern_of(&self, pack: usize) -> usize {
        let mut at = self.shortcuts[pack >> self.shift];
        while self.ends[at] <= pack {
            at += 1;
        }
        at
    }
}

/// Every number below `count` once, in steps of `count` over the golden ratio, so that any stretch
/// of the sequence is spread over the whole range.
fn scattered(count: usize) -> impl Iterator<Item = usize> {
    fn gcd(a: usize, b: usize) -> usize {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let mut stride = usize::try_from((count as u64 * 0x9E37_79B9) >> 32).expect("below `count`");
    while gcd(count, stride) > 1 {
        stride += 1;
    }
    let step = move |&at: &usize| Some(at + stride - if at + stride < count { 0 } else { count });
    std::iter::successors(Some(0), step).take(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naive_best_fit(lengths: &[u32], capacity: u32) -> usize {
        let mut lengths = lengths.to_vec();
        lengths.sort_unstable();
        let mut spaces: Vec<u32> = Vec::new();
        for &length in lengths.iter().rev() {
            match spaces.iter_mut().filter(|space| **space >= length).min() {
                Some(space) => *space -= length,
                None => spaces.push(capacity - length),
            }
        }
        spaces.len()
    }

    /// Lengths from 1 to the capacity, in bands of every width and position.
    fn cases() -> impl Iterator<Item = (Vec<u32>, u32)> {
        let mut state = 1_u64;
        let mut below = move |limit: u32| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 32) as u32 % limit
        };
        [1, 2, 7, 30, 512, (1 << 31) - 1].repeat(300).into_iter().map(move |capacity| {
            let longest = 1 + below(capacity);
            let band = 1 + below(longest);
            ((0..below(120)).map(|_| longest - below(band)).collect(), capacity)
        })
    }

    #[test]
    fn best_fit_on_the_histogram_uses_as_many_packs_as_row_by_row() {
        for (lengths, capacity) in cases() {
            let classes =
                Histogram::new(&lengths, &mut Interrupt::new(&mut || false)).unwrap().classes;
            let patterns = best_fit(&classes, capacity, &mut Interrupt::new(&mut || false));
            assert_eq!(patterns.unwrap().packs(), naive_best_fit(&lengths, capacity));
        }
    }

    #[test]
    fn both_heuristics_place_every_row_within_the_capacity() {
        for (lengths, capacity) in cases() {
            let classes =
                Histogram::new(&lengths, &mut Interrupt::new(&mut || false)).unwrap().classes;
            for heuristic in [best_fit, least_slack] {
                let found = heuristic(&classes, capacity, &mut Interrupt::new(&mut || false));
                let found = found.unwrap();
                let mut placed = vec![0; classes.len()];
                for pattern in &found.patterns {
                    let mut tokens = 0;
                    for &class in &found.classes[pattern.rows.clone()] {
                        placed[class as usize] += pattern.packs;
                        tokens += classes[class as usize].length;
                    }
                    assert!((1..=capacity).contains(&tokens));
                }
                assert!(placed.into_iter().eq(classes.iter().map(|class| class.rows)));
            }
        }
    }

    #[test]
    fn scattering_is_a_permutation() {
        for count in 0..300 {
            let mut order: Vec<_> = scattered(count).collect();
            order.sort_unstable();
            assert!(order.into_iter().eq(0..count));
        }
    }

    #[test]
    fn every_stage_can_be_stopped() {
        let lengths: Vec<u32> = (0..4 << 15).map(|row| 1 + row % 5).collect();
        let stopped_at = |last: u32| {
            let mut asks = 0;
            let mut should_stop = || {
                asks += 1;
                asks == last
            };
            Plan::new(&lengths, 16, &mut Interrupt::new(&mut should_stop)).err()
        };
        // Counting, sorting and dealing each go through the rows.
        for last in 1..=11 {
            assert_eq!(stopped_at(last), Some(Error::Interrupted));
        }
        assert_eq!(stopped_at(100), None);
    }

    #[test]
    fn a_long_search_can_be_stopped() {
        let lengths: Vec<u32> = (1..100_000).collect();
        let plan = Plan::new(&lengths, 1 << 20, &mut Interrupt::new(&mut || true));
        assert_eq!(plan, Err(Error::Interrupted));
    }
}
