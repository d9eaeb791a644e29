//! Plans, against best-fit decreasing done one row at a time.

use fastcollate_core::pack::{Interrupt, Pieces, Plan, Strategy};

use crate::choices::Choices;

pub fn check(choices: &mut Choices) {
    let largest = choices.pick(&[8, 64, 600, 70_000, i32::MAX as usize]);
    let capacity = largest - choices.up_to(largest - 1);
    let strategy = choices.pick(&[
        None,
        None,
        Some(Strategy::Truncate),
        Some(Strategy::Split),
        Some(Strategy::Wrap),
    ]);
    let longest = choices.up_to(capacity);
    let (band, repeats) = (choices.up_to(longest), choices.pick(&[0, 3, 30]));
    let count = choices.up_to(240 / (2 + repeats));
    let classes = choices.many(count, |choices| {
        let packs = if strategy.is_some() { choices.pick(&[0, 0, 0, 1, 3]) } else { 0 };
        let length = (longest - choices.up_to(band)) as u64 + packs * capacity as u64;
        vec![length; 1 + choices.up_to(repeats)]
    });
    let (lengths, capacity) = (classes.concat(), u32::try_from(capacity).unwrap());
    match strategy {
        None => plan(&lengths, capacity),
        Some(strategy) => pieces(&lengths, capacity, strategy),
    }
}

fn best_fit_packs(lengths: &[u32], capacity: u32) -> usize {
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

/// Each pack's count of tokens. No pack may be without rows, or over the capacity.
fn loads(lengths: &[u32], offsets: &[u32], capacity: u32) -> Vec<u64> {
    assert_eq!((offsets[0], offsets[offsets.len() - 1] as usize), (0, lengths.len()));
    let load = |ends: &[u32]| {
        let pack = &lengths[ends[0] as usize..ends[1] as usize];
        let tokens: u64 = pack.iter().copied().map(u64::from).sum();
        assert!(!pack.is_empty() && tokens <= capacity.into());
        tokens
    };
    offsets.windows(2).map(load).collect()
}

fn plan(lengths: &[u64], capacity: u32) {
    let lengths: Vec<u32> = lengths.iter().map(|&length| length.try_into().unwrap()).collect();
    let plan = Plan::new(&lengths, capacity, &mut Interrupt::new(&mut || false)).unwrap();
    let placed: Vec<u32> = plan.indices.iter().map(|&row| lengths[row as usize]).collect();
    let loads = loads(&placed, &plan.offsets, capacity);
    assert_eq!(loads.iter().sum::<u64>(), plan.tokens);
    assert!(loads.len() <= best_fit_packs(&lengths, capacity));
    let mut rows = plan.indices;
    rows.sort_unstable();
    assert!(rows.into_iter().eq((0..).take(lengths.len())));
}

fn pieces(lengths: &[u64], capacity: u32, strategy: Strategy) {
    let pieces =
        Pieces::new(lengths, capacity, strategy, &mut Interrupt::new(&mut || false)).unwrap();
    let loads = loads(&pieces.lengths, &pieces.offsets, capacity);
    let mut found: Vec<_> = (0..pieces.rows.len())
        .map(|at| (pieces.rows[at], pieces.starts[at], u64::from(pieces.lengths[at])))
        .collect();
    if strategy == Strategy::Wrap {
        assert!(loads.iter().rev().skip(1).all(|&load| load == u64::from(capacity)));
    } else {
        assert!(loads.len() <= best_fit_packs(&pieces.lengths, capacity));
        found.sort_unstable();
    }
    let (capacity, mut expected, mut total) = (u64::from(capacity), Vec::new(), 0);
    for (&length, row) in lengths.iter().zip(0..) {
        let end = if strategy == Strategy::Truncate { length.min(capacity) } else { length };
        let mut start = 0;
        while start < end {
            let used = if strategy == Strategy::Wrap { total % capacity } else { 0 };
            let taken = (end - start).min(capacity - used);
            expected.push((row, start, taken));
            (start, total) = (start + taken, total + taken);
        }
    }
    assert_eq!(found, expected);
}
