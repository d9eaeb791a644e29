//! Conversion, widths, truncation and joined rows, each against its definition.

use fastcollate_core::convert::{convert, narrowest};
use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::layout::{Piece, Side, truncate};
use fastcollate_core::width::{Padding, Width};
use fastcollate_core::{flatten, with_element};

use crate::choices::Choices;

pub fn check(choices: &mut Choices) {
    choices.pick(&[conversion, narrowing, width, truncation, joined_rows, runs])(choices);
}

const DTYPES: [DType; 12] = {
    use DType::{Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64]
};

/// Next to a power of two, where types end.
fn edge(choices: &mut Choices, bits: usize) -> i128 {
    ((1 << choices.up_to(bits)) + choices.pick(&[-1, 0, 1])) * choices.pick(&[1, 1, 1, -1])
}

fn fits(value: i128, dtype: DType) -> bool {
    let bits = 8 * dtype.size();
    match dtype {
        DType::Bool => (0..2).contains(&value),
        _ if dtype.is_unsigned() => (0..1 << bits).contains(&value),
        _ => (-(1 << (bits - 1))..1 << (bits - 1)).contains(&value),
    }
}

/// The value as a float, and as an integer if it is one.
#[allow(clippy::cast_possible_truncation, clippy::cast_precision_loss, clippy::float_cmp)]
fn parts(value: Scalar) -> (f64, Option<i128>) {
    match value {
        Scalar::Bool(value) => (value.into(), Some(value.into())),
        Scalar::Int(value) => (value as f64, Some(value.into())),
        Scalar::UInt(value) => (value as f64, Some(value.into())),
        Scalar::Float(value) => (value, (value.floor() == value).then_some(value as i128)),
    }
}

fn conversion(choices: &mut Choices) {
    let (from, to) = (choices.pick(&DTYPES), choices.pick(&DTYPES));
    let (count, bits) = (choices.up_to(70), choices.up_to(65));
    let odd = [0.5, f64::NAN, f64::INFINITY, -0.0, 65_519.0, 65_520.0, 1e30, -1e39];
    let values = choices.many(count, |choices| match (choices.up_to(40), edge(choices, bits)) {
        (40, _) => Scalar::Float(choices.pick(&odd)),
        (_, value) => i64::try_from(value)
            .map_or(Scalar::UInt(value.try_into().unwrap_or(u64::MAX)), Scalar::Int),
    });
    let (given, found) = with_element!(from, S => {
        let source: Vec<S> = values.into_iter().filter_map(S::from_scalar).collect();
        let found = with_element!(to, T => converted::<S, T>(&source));
        (source.into_iter().map(S::to_scalar).collect::<Vec<_>>(), found)
    });
    // The least magnitude that rounds to infinity, the relative error, and the least number.
    let (overflow, error, least) = match to {
        DType::F16 => (65_520.0, 0.5_f64.powi(11), 0.5_f64.powi(24)),
        DType::F32 => (f64::from(f32::MAX) + 2_f64.powi(103), 0.5_f64.powi(24), 0.0),
        _ => (f64::INFINITY, 0.0, 0.0),
    };
    let misfit = given.iter().find(|&&value| match (to.kind(), parts(value)) {
        (Kind::Float, (float, _)) => float.is_finite() && float.abs() >= overflow,
        (_, (_, whole)) => !whole.is_some_and(|whole| fits(whole, to)),
    });
    // As text, since NaN equals nothing.
    assert_eq!(format!("{:?}", found.as_ref().err()), format!("{misfit:?}"), "{from} to {to}");
    for (&found, &given) in found.iter().flatten().zip(&given) {
        let ((found, found_whole), (given, given_whole)) = (parts(found), parts(given));
        if to.kind() != Kind::Float {
            assert_eq!(found_whole, given_whole);
        } else if given.is_finite() {
            assert!((found - given).abs() <= given.abs() * error + least, "{given} became {found}");
        } else {
            assert_eq!(found.to_string(), given.to_string());
        }
    }
}

fn converted<S: Element, T: Element>(source: &[S]) -> Result<Vec<Scalar>, Scalar> {
    let mut out = vec![T::from_scalar(Scalar::Int(1)).unwrap(); source.len()];
    convert(source, &mut out).map(|()| out.into_iter().map(T::to_scalar).collect())
}

fn narrowing(choices: &mut Choices) {
    let (count, bits) = (choices.up_to(40), choices.up_to(40));
    let values = choices.many(count, |choices| i64::try_from(edge(choices, bits)).unwrap());
    let holds_all = |dtype: DType| values.iter().all(|&value| fits(value.into(), dtype));
    let least = DTYPES[1..9].iter().filter(|&&dtype| holds_all(dtype)).map(|d| d.size()).min();
    let found = narrowest(&values);
    assert!(holds_all(found));
    assert_eq!(Some(found.size()), least);
}

fn width(choices: &mut Choices) {
    let size = |choices: &mut Choices| match choices.up_to(20) {
        20 => usize::MAX - choices.up_to(9),
        _ => choices.up_to(12),
    };
    let (rows, count) = (1 + choices.up_to(3), choices.up_to(3));
    let lengths = choices.many(rows, |choices| choices.up_to(12));
    let (limit, buckets, multiple_of) = (size(choices), choices.many(count, size), size(choices));
    let round = |width: usize| {
        let multiple = multiple_of.max(1) as u128;
        usize::try_from((width as u128).div_ceil(multiple) * multiple).unwrap_or(usize::MAX)
    };
    let longest = *lengths.iter().max().unwrap();
    let if_even = lengths.iter().all(|&length| length == longest).then_some(longest);
    let bucket = buckets.iter().map(|&b| round(b)).filter(|&width| width >= longest).min();
    for (padding, expected) in [
        (Padding::Off, if_even),
        (Padding::Longest, Some(round(longest))),
        (Padding::To(limit), Some(round(limit)).filter(|&width| width >= longest).or(if_even)),
        (Padding::Buckets(buckets), bucket),
    ] {
        let width = Width { padding, multiple_of };
        let found = width.of("ids", lengths.iter().copied()).ok();
        // With no bucket at all, there is no row to blame for rows of no length.
        assert!(found == expected || count + longest == 0, "{width:?} {lengths:?}: {found:?}");
    }
}

fn truncation(choices: &mut Choices) {
    let length = choices.up_to(30);
    let (limit, end) = (choices.up_to(length), choices.up_to(length));
    let real = choices.up_to(end)..end;
    let [cut, side] = [(); 2].map(|()| choices.pick(&[Side::Left, Side::Right]));
    let take = truncate(length, &real, limit, cut);
    assert!(take.len() == limit && take.end <= length);
    let lost = real.len().saturating_sub(limit);
    let expected =
        if cut == Side::Left { real.start + lost..real.end } else { real.start..real.end - lost };
    assert!(take.clone().filter(|at| real.contains(at)).eq(expected.clone()));

    let width = limit + choices.up_to(5);
    let part = Piece::new(take.clone(), width, side).for_part(&real);
    let first = if side == Side::Left { width - limit } else { 0 };
    let places = expected.map(|at| (at - real.start, first + at - take.start));
    assert!(part.take.clone().zip(part.at..).eq(places) && part.end() <= width);
}

fn joined_rows(choices: &mut Choices) {
    let width = 1 + choices.up_to(40);
    let (mut offsets, mut ends) = (vec![0], Vec::new());
    // For each position: its row, its place in the row, and the row's number on its line.
    let mut tokens: Vec<(i32, i64, i32)> = Vec::new();
    let mut row = 0;
    for _ in 0..=choices.up_to(2) {
        let (end, mut used, mut number) = (choices.up_to(width), 0, 0);
        while used < width {
            let length = if used < end { 1 + choices.up_to(end - used - 1) } else { width - used };
            number = if used < end { number + 1 } else { 0 };
            tokens.extend((0..).take(length).map(|place| (row, place, number)));
            offsets.push(tokens.len());
            (row, used) = (row + 1, used + length);
        }
        ends.push(end);
    }
    let first = choices.pick(&[0, 2, -5, 1 << 40]);
    let [mut positions, mut labels] = [(); 2].map(|()| vec![77_i64; tokens.len()]);
    let [mut rows, mut segments] = [(); 2].map(|()| vec![77; tokens.len()]);
    let (mut mask, is_causal) = (vec![77.0; tokens.len() * width], choices.pick(&[true, false]));
    flatten::positions(&mut positions, &offsets, first);
    flatten::row_numbers(&mut rows, &offsets);
    flatten::segment_ids(&mut segments, &offsets, width, &ends);
    flatten::hide_first_tokens(&mut labels, &offsets, -1);
    flatten::fill_padding(&mut labels, width, &ends, -2);
    flatten::block_mask(&mut mask, &offsets, width, is_causal);
    for (at, &(row, place, number)) in tokens.iter().enumerate() {
        assert_eq!((rows[at], positions[at], segments[at]), (row, first + place, number));
        let label = match (number, place) {
            (0, _) => -2,
            (_, 0) => -1,
            _ => 77,
        };
        assert_eq!(labels[at], label);
        for (value, key) in mask[at * width..][..width].iter().zip(at / width * width..) {
            let sees = tokens[key].0 == row && (key <= at || !is_causal);
            assert_eq!(value.to_bits(), if sees { 0 } else { f32::MIN.to_bits() });
        }
    }
}

fn runs(choices: &mut Choices) {
    let (count, kinds) = (choices.up_to(70), 1 + choices.up_to(4));
    let values = choices.many(count, |choices| choices.pick(&[1, 2, i64::MIN, 0, 0][..kinds]));
    let is_real = |at: usize| values.get(at).is_some_and(|&value| value != 0);
    let starts = (0..count).filter(|&at| is_real(at) && (at == 0 || !is_real(at - 1)));
    let ends = (1..=count).filter(|&at| is_real(at - 1) && !is_real(at));
    assert!(flatten::real_runs(&values).eq(starts.zip(ends).map(|(start, end)| start..end)));
    assert!(flatten::restarts(&values).eq((1..count).filter(|&at| values[at] <= values[at - 1])));
}
