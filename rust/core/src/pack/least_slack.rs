//! Fills one pack at a time: the longest rows, then the one or two that leave the least room.
//!
//! Best-fit decreasing pairs long rows until the gap beside them is too small for any other row.
//! Where short rows are scarce that wastes a few percent, and looking two rows ahead avoids it.

use super::Interrupt;
use super::histogram::Class;
use super::patterns::{Patterns, Run};
use super::stock::{Item, Stock};
use crate::Result;
use crate::error::try_reserve;

/// About how many pairs are tried in all, so that the search isn't quadratic in distinct lengths.
const PAIRS_IN_ALL: usize = 1 << 21;
const FEWEST_PAIRS_PER_PACK: usize = 32;

/// `classes` are shortest first, with lengths from 1 to `capacity`.
pub fn least_slack(
    classes: &[Class],
    capacity: u32,
    interrupt: &mut Interrupt,
) -> Result<Patterns> {
    let mut stock = Stock::new(classes)?;
    let tries = (PAIRS_IN_ALL / classes.len().max(1)).max(FEWEST_PAIRS_PER_PACK);
    let mut patterns = Patterns::default();
    let mut runs = Vec::new();
    loop {
        runs.clear();
        fill_one_pack(&mut stock, capacity, tries, &mut runs)?;
        let Some(again) = runs.iter().map(|run| stock.left(run.class) / run.rows).min() else {
            return Ok(patterns);
        };
        for run in &runs {
            stock.remove(run.class, run.rows * again);
        }
        interrupt.count(runs.len())?;
        patterns.push(&runs, 1 + again)?;
    }
}

/// Leaves `runs` empty only if the stock is.
fn fill_one_pack(
    stock: &mut Stock,
    capacity: u32,
    tries: usize,
    runs: &mut Vec<Run>,
) -> Result<()> {
    let mut room = capacity;
    while let Some(longest) = stock.longest_within(room) {
        // Long rows are the hardest to place, so they go in until two more could fill the pack.
        let bulk = ((room - 1) / longest.length).saturating_sub(1).max(runs.is_empty().into());
        if bulk > 0 {
            room -= take(stock, longest, bulk.min(longest.left), runs)?;
        } else if let Some([long, short]) = pair_fuller_than(stock, longest.length, room, tries) {
            room -= take(stock, long, 1, runs)? + take(stock, short, 1, runs)?;
        } else {
            room -= take(stock, longest, 1, runs)?;
        }
    }
    Ok(())
}

/// The two rows that come closest to `room`, if together they are longer than `single`.
/// Of equally full pairs it is the most plentiful one, which keeps a choice for later packs.
fn pair_fuller_than(stock: &mut Stock, single: u32, room: u32, tries: usize) -> Option<[Item; 2]> {
    if single == room {
        return None;
    }
    let (mut best, mut best_score) = (None, (single, u64::MAX));
    let mut consider = |long: Item, short: Item| {
        let score = (long.length + short.length, u64::from(long.left) + u64::from(short.left));
        if score > best_score {
            (best, best_score) = (Some([long, short]), score);
        }
    };

    // From the middle outwards: first the best pair within half of the room, then across it.
    let mut short = stock.longest_within(room / 2)?;
    if short.left > 1 {
        consider(short, Item { left: 0, ..short });
    } else if let Some(next) = stock.shorter_than(short) {
        consider(short, next);
    }
    let mut longer = stock.longer_than(short);
    for _ in 0..tries {
        let Some(long) = longer else { break };
        if long.length + short.length <= room {
            consider(long, short);
            longer = stock.longer_than(long);
        } else if let Some(next) = stock.shorter_than(short) {
            short = next;
        } else {
            break;
        }
    }
    best
}

/// Moves rows into the pack `runs`, which has one run per class, and returns their tokens.
fn take(stock: &mut Stock, item: Item, rows: u32, runs: &mut Vec<Run>) -> Result<u32> {
    let Item { class, length, .. } = item;
    stock.remove(class, rows);
    try_reserve(runs, 1)?;
    // Runs are kept longest first. A new one nearly always belongs at the end.
    let at = runs.partition_point(|run| run.class > class);
    match runs.get_mut(at) {
        Some(run) if run.class == class => run.rows += rows,
        _ => runs.insert(at, Run { class, rows }),
    }
    Ok(length * rows)
}
