use super::*;

const TIME: Price = Price { part: 10.0, token: 1.0, pair: 0.01, context: 0.0 };

fn options(way: Way) -> Options {
    Options {
        ways: vec![way],
        time: TIME,
        memory: Price::default(),
        least_gain: Some(1.0),
        is_one_part: false,
        mask_width: Some(usize::MAX),
    }
}

/// Ids, in which 0 is padding.
fn planned(ids: &[i64], width: usize, options: &Options) -> Option<Plan> {
    let attended: Vec<u8> = ids.iter().map(|&id| u8::from(id != 0)).collect();
    let mut rows = Rows::new(&attended, None, width).unwrap()?;
    rows.set_ids(ids).unwrap();
    plan(&rows, options).unwrap()
}

fn of_lengths(lengths: &[usize], width: usize) -> Vec<i64> {
    let row = |(&length, id)| (0..width).map(move |at| if at < length { id } else { 0 });
    lengths.iter().zip(1..).flat_map(row).collect()
}

fn dims(plan: &Plan) -> Vec<[usize; 2]> {
    plan.parts.iter().map(crate::placement::Placement::dims).collect()
}

fn numbers(mut state: u64) -> impl FnMut(usize) -> usize {
    move |below| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    }
}

#[test]
fn a_split_is_the_cheapest_of_all_cuts() {
    let mut next = numbers(1);
    for _ in 0..200 {
        let mut lengths: Vec<usize> = (0..=next(7)).map(|_| 1 + next(60)).collect();
        let plan = planned(&of_lengths(&lengths, 64), 64, &options(Way::Split)).unwrap();
        lengths.sort_unstable();
        let price = |cuts: usize| {
            let ends =
                (0..lengths.len()).filter(|at| at + 1 == lengths.len() || cuts >> at & 1 == 1);
            let mut start = 0;
            let part = |end: usize| {
                let lines = end + 1 - std::mem::replace(&mut start, end + 1);
                (lines, Size { width: lengths[end], context: 0 })
            };
            TIME.of(&ends.map(part).collect::<Vec<_>>())
        };
        let least = (0..1 << lengths.len()).map(price).fold(f64::INFINITY, f64::min);
        let whole = TIME.of(&[(lengths.len(), Size { width: 64, context: 0 })]);
        assert!((plan.gain - whole / least).abs() < 1e-9, "{lengths:?}");
    }
}

#[test]
fn every_token_sees_what_it_saw_in_its_row() {
    let (mut next, mut tried) = (numbers(2), 0);
    for case in 0..600 {
        let (way, is_causal) =
            [(Way::Join, false), (Way::Join, true), (Way::Prefix, true)][case % 3];
        let (width, mut ids) = (1 + next(9), Vec::new());
        for _ in 0..=next(7) {
            let length = 1 + next(width);
            let start = if case % 2 == 0 { 0 } else { width - length };
            let id = |at| if (start..start + length).contains(&at) { [1, 2][next(2)] } else { 0 };
            ids.extend((0..width).map(id));
        }
        let forced = Options { least_gain: None, is_one_part: case % 5 == 0, ..options(way) };
        let Some(plan) = planned(&ids, width, &forced) else { continue };
        tried += 1;
        // For each slot, the columns and ids of the keys that it sees.
        let mut seen: Vec<Vec<(usize, i64)>> = Vec::new();
        for (part, [lines, wide]) in dims(&plan).into_iter().enumerate() {
            let (mut sources, mut hidden) = (vec![0; lines * wide], vec![9; lines * wide * wide]);
            plan.sources(part, &mut sources);
            plan.hidden(part, is_causal, &mut hidden).unwrap();
            for (query, keys) in hidden.chunks(wide).enumerate() {
                let source = |key| usize::try_from(sources[query / wide * wide + key]).unwrap();
                let visible = (0..wide).filter(|&key| keys[key] == 0).map(source);
                seen.push(visible.map(|at| (at % width, ids[at])).collect());
            }
        }
        for (at, &slot) in plan.slots.iter().enumerate() {
            assert_eq!(slot < 0, ids[at] == 0);
            let Ok(slot) = usize::try_from(slot) else { continue };
            let row = ids[at / width * width..][..width].iter().copied().enumerate();
            let is_key =
                |&(column, id): &(usize, i64)| id != 0 && (!is_causal || column <= at % width);
            assert_eq!(seen[slot], row.filter(is_key).collect::<Vec<_>>());
        }
    }
    assert!(tried > 400);
}

#[test]
fn prefixes_nest() {
    let ids = [[1, 2, 3, 4], [1, 2, 6, 7], [1, 2, 3, 5], [1, 2, 6, 0]].concat();
    let plan = planned(&ids, 4, &options(Way::Prefix)).unwrap();
    assert_eq!(dims(&plan), [[1, 7]]);
    assert_eq!(plan.slots, [[0, 1, 2, 3], [0, 1, 5, 6], [0, 1, 2, 4], [0, 1, 5, -1]].concat());
}

#[test]
fn a_batch_without_waste_is_left_alone() {
    let all = Options { ways: vec![Way::Split, Way::Join, Way::Prefix], ..options(Way::Split) };
    assert!(planned(&of_lengths(&[30; 8], 30), 30, &all).is_none());
}

#[test]
fn the_limits_hold() {
    let ids = of_lengths(&[40, 10, 10, 10, 10], 40);
    let forced = Options { least_gain: None, ..options(Way::Join) };
    let narrow = Options { mask_width: Some(39), ..forced.clone() };
    assert!(planned(&ids, 40, &narrow).is_none());
    let by_offsets = Options { mask_width: None, ..forced.clone() };
    assert_eq!(dims(&planned(&ids, 40, &by_offsets).unwrap()), [[1, 80]]);
    let one = Options { is_one_part: true, ..forced.clone() };
    assert_eq!(dims(&planned(&ids, 40, &one).unwrap()), [[2, 40]]);
    let quadratic = Options { memory: Price { pair: 1.0, ..Price::default() }, ..forced };
    assert!(planned(&of_lengths(&[40, 30], 40), 40, &quadratic).is_none());
}

#[test]
fn padding_that_the_loss_reads_is_kept_or_stops_the_plan() {
    let (right, left) = ([1, 0, 0, 0], [0, 0, 1, 1]);
    let rows = Rows::new(&right, Some(&[1, 1, 0, 0]), 4).unwrap().unwrap();
    assert_eq!((rows.extent(0), rows.are_solid), (0..2, false));
    assert!(Rows::new(&left, Some(&[0, 1, 1, 0]), 4).unwrap().is_none());
    assert!(Rows::new(&[0; 4], None, 4).unwrap().is_none());
}
