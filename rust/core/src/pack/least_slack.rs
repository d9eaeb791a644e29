//! Fills one pack at a time: the longest rows, then the one or two that leave the least room.
//!
//! Best-fit decreasing pairs long rows until the gap beside them is too small for any other row.
//! Where short rows are scarce that wastes a few percent, and looking two rows ahead avoids it.

use std::collections::BTreeMap;

use super::histogram::Class;
use super::patterns::{Patterns, Run};
use super::{Interrupt, PackError};

/// About how many pairs are tried in all, so that the search isn't quadratic in distinct lengths.
const PAIRS_IN_ALL: usize = 1 << 21;
const FEWEST_PAIRS_PER_PACK: usize = 32;

/// `classes` are shortest first, with lengths from 1 to `capacity`.
pub fn least_slack(
    classes: &[Class],
    capacity: u32,
    interrupt: &mut Interrupt,
) -> Result<Patterns, PackError> {
    let mut stock = Stock::new(classes);
    let mut patterns = Patterns::default();
    let mut runs = Vec::new();
    while !stock.by_length.is_empty() {
        interrupt.step()?;
        runs.clear();
        stock.fill_one_pack(capacity, &mut runs);

        let again = runs.iter().map(|run| stock.left[run.class as usize] / run.rows).min();
        let again = again.expect("the longest row fits an empty pack");
        for run in &runs {
            stock.remove(run.class, run.rows * again);
        }
        patterns.push(&runs, 1 + again)?;
    }
    Ok(patterns)
}

/// The rows that have no pack yet.
struct Stock<'a> {
    classes: &'a [Class],
    /// The number of rows in each class.
    left: Vec<u32>,
    /// The class of each length that has rows left.
    by_length: BTreeMap<u32, u32>,
}

impl<'a> Stock<'a> {
    fn new(classes: &'a [Class]) -> Self {
        Self {
            classes,
            left: classes.iter().map(|class| class.rows).collect(),
            by_length: classes.iter().map(|class| class.length).zip(0..).collect(),
        }
    }

    fn fill_one_pack(&mut self, capacity: u32, runs: &mut Vec<Run>) {
        let mut room = capacity;
        while let Some((&longest, &class)) = self.by_length.range(..=room).next_back() {
            // Long rows are the hardest to place, so they go in until two more could fill the pack.
            let bulk = ((room - 1) / longest).saturating_sub(1).max(runs.is_empty().into());
            if bulk > 0 {
                room -= self.take(longest, bulk.min(self.left[class as usize]), runs);
            } else if let Some([long, short]) = self.pair_fuller_than(longest, room) {
                room -= self.take(long, 1, runs) + self.take(short, 1, runs);
            } else {
                room -= self.take(longest, 1, runs);
            }
        }
    }

    /// The two lengths that come closest to `room`, if together they are more than `single`.
    /// Of equally full pairs it is the most plentiful one, which keeps a choice for later packs.
    fn pair_fuller_than(&self, single: u32, room: u32) -> Option<[u32; 2]> {
        if single == room {
            return None;
        }
        let in_stock =
            |(&length, &class): (&u32, &u32)| Class { length, rows: self.left[class as usize] };
        let (mut best, mut best_score) = (None, (single, u64::MAX));
        let mut consider = |long: Class, short: Class| {
            let score = (long.length + short.length, u64::from(long.rows) + u64::from(short.rows));
            if score > best_score {
                (best, best_score) = (Some([long.length, short.length]), score);
            }
        };

        // From the middle outwards: first the best pair within half of the room, then across it.
        let mut shorter = self.by_length.range(..=room / 2).rev().map(in_stock);
        let mut short = shorter.next()?;
        if short.rows > 1 {
            consider(short, Class { rows: 0, ..short });
        } else if let Some(next) = shorter.clone().next() {
            consider(short, next);
        }
        let mut longer = self.by_length.range(room / 2 + 1..).map(in_stock).peekable();
        for _ in 0..(PAIRS_IN_ALL / self.classes.len()).max(FEWEST_PAIRS_PER_PACK) {
            if let Some(long) = longer.next_if(|long| long.length + short.length <= room) {
                consider(long, short);
            } else if let (Some(_), Some(next)) = (longer.peek(), shorter.next()) {
                short = next;
            } else {
                break;
            }
        }
        best
    }

    /// Moves rows into the pack `runs`, which has one run per class, and returns their tokens.
    fn take(&mut self, length: u32, rows: u32, runs: &mut Vec<Run>) -> u32 {
        let class = self.by_length[&length];
        self.remove(class, rows);
        // Runs are kept longest first. A new one nearly always belongs at the end.
        let at = runs.partition_point(|run| run.class > class);
        match runs.get_mut(at) {
            Some(run) if run.class == class => run.rows += rows,
            _ => runs.insert(at, Run { class, rows }),
        }
        length * rows
    }

    fn remove(&mut self, class: u32, rows: u32) {
        let left = &mut self.left[class as usize];
        *left -= rows;
        if *left == 0 {
            self.by_length.remove(&self.classes[class as usize].length);
        }
    }
}
