//! Conversion, widths and truncation, each against its definition.

use fastcollate_core::convert::{convert, narrowest};
use fastcollate_core::documents::{Cut, real_runs};
use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::placement::Side;
use fastcollate_core::width::{Padding, Width};
use fastcollate_core::with_element;

use crate::choices::Choices;

pub fn check(choices: &mut Choices) {
    choices.pick(&[conversion, narrowing, width, truncation, runs])(choices);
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
    let cut = choices.pick(&[Side::Left, Side::Right]);
    let take = Cut { limit, side: cut }.kept(length, &real);
    assert!(take.len() == limit && take.end <= length);
    let lost = real.len().saturating_sub(limit);
    let expected =
        if cut == Side::Left { real.start + lost..real.end } else { real.start..real.end - lost };
    assert!(take.filter(|at| real.contains(at)).eq(expected));
}

fn runs(choices: &mut Choices) {
    let (count, kinds) = (choices.up_to(70), 1 + choices.up_to(4));
    let values = choices.many(count, |choices| choices.pick(&[1, 2, i64::MIN, 0, 0][..kinds]));
    let is_real = |at: usize| values.get(at).is_some_and(|&value| value != 0);
    let starts = (0..count).filter(|&at| is_real(at) && (at == 0 || !is_real(at - 1)));
    let ends = (1..=count).filter(|&at| is_real(at - 1) && !is_real(at));
    assert!(real_runs(&values).eq(starts.zip(ends).map(|(start, end)| start..end)));
}
