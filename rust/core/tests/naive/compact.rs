//! The planners of `compact`, against their definitions.

use std::collections::BTreeSet;

use fastcollate_core::compact::{Batch, Price, Size, group, plan_tokens};

use super::choices::Choices;

pub fn check_tokens(choices: &mut Choices) {
    let (width, depth) = (1 + choices.up_to(7), choices.up_to(2));
    let count = width * choices.up_to(6);
    let kept = choices.many(count, |choices| choices.pick(&[1, 1, 1, 0]));
    let starts: Vec<u8> =
        (0..count).map(|at| u8::from(at % width == 0 || choices.up_to(9) == 9)).collect();
    let features = choices.many(count * depth, |choices| choices.pick(&[1, 1, 1, 2]));
    let plan = plan_tokens(Batch { kept: &kept, starts: &starts, features: &features }).unwrap();

    // The kept positions of its sequence, up to itself.
    let history = |at: usize| -> Vec<usize> {
        let start = (0..=at).rfind(|&earlier| starts[earlier] == 1).unwrap();
        (start..=at).filter(|&earlier| kept[earlier] == 1).collect()
    };
    let identity = |at: usize| -> Vec<i64> {
        if depth == 0 {
            return vec![at.try_into().unwrap()];
        }
        history(at).iter().flat_map(|&one| &features[one * depth..][..depth]).copied().collect()
    };
    let positions: Vec<usize> = (0..count).filter(|&at| kept[at] == 1).collect();
    let unique: BTreeSet<_> = positions.iter().map(|&at| identity(at)).collect();
    assert_eq!(plan.sources.len(), unique.len());
    assert!(depth > 0 || plan.sources == positions);
    assert!(plan.slots.iter().all(|&slot| slot < unique.len().max(1)));
    for &at in &positions {
        assert_eq!(identity(plan.sources[plan.slots[at]]), identity(at));
    }
    assert_eq!(plan.query_offsets.last(), Some(&unique.len()));
    for (queries, keys) in plan.query_offsets.windows(2).zip(plan.key_offsets.windows(2)) {
        let (queries, keys) = (&plan.sources[queries[0]..queries[1]], &plan.keys[keys[0]..keys[1]]);
        assert!(keys.ends_with(queries));
        assert_eq!(keys, history(*queries.last().unwrap()));
    }
}

pub fn check_groups(choices: &mut Choices) {
    let price = Price { call: choices.pick(&[0.0, 30.0, 900.0]), query: 1.0, key: 0.0, pair: 0.5 };
    let count = 1 + choices.up_to(7);
    let mut lengths = choices.many(count, |choices| 1 + choices.up_to(60));
    let size = |length| Size { queries: length, keys: length };
    let cost = |rows: &[usize]| price.of(rows.len(), size(*rows.iter().max().unwrap()));

    let groups = group(&lengths.iter().copied().map(size).collect::<Vec<_>>(), &price);
    let mut rows = groups.concat();
    rows.sort_unstable();
    assert!(rows.into_iter().eq(0..count));
    let of_rows = |rows: &Vec<usize>| rows.iter().map(|&row| lengths[row]).collect::<Vec<_>>();
    let found: f64 = groups.iter().map(|rows| cost(&of_rows(rows))).sum();

    lengths.sort_unstable();
    let with_cuts = |cuts: usize| {
        let mut at = 0;
        let is_cut = |_: &usize| {
            at += 1;
            cuts >> (at - 1) & 1 == 1
        };
        lengths.split_inclusive(is_cut).map(cost).sum::<f64>()
    };
    let least = (0..1 << count).map(with_cuts).fold(f64::INFINITY, f64::min);
    assert!((found - least).abs() < 1e-9, "{lengths:?}");
}
