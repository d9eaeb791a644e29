//! Copies runs of numbers from one type to another.

use crate::element::{DType, Element, Scalar};
use crate::simd::vectorized;

/// Copies `source` into `out`, of the same length, or returns the first value that doesn't fit.
pub fn convert<S: Element, T: Element>(source: &[S], out: &mut [T]) -> Result<(), Scalar> {
    if S::DTYPE == T::DTYPE {
        out.copy_from_slice(bytemuck::cast_slice(source));
        return Ok(());
    }
    // An early exit would keep the loop from being vectorized, so the culprit is sought afterwards.
    let all_fit = vectorized(
        #[inline(always)]
        || {
            let mut all_fit = true;
            for (slot, value) in out.iter_mut().zip(source) {
                let converted = T::from_scalar(value.to_scalar());
                all_fit &= converted.is_some();
                *slot = converted.unwrap_or(T::zeroed());
            }
            all_fit
        },
    );
    if all_fit {
        return Ok(());
    }
    source.iter().map(|value| value.to_scalar()).find(|&v| !T::DTYPE.holds(v)).map_or(Ok(()), Err)
}

/// The smallest type that holds all of `values`.
pub fn narrowest(values: &[i64]) -> DType {
    // Folding a negative number onto its complement leaves the count of bits that it needs.
    let (signs, magnitudes) = vectorized(
        #[inline(always)]
        || values.iter().fold((0, 0), |(signs, all), &v| (signs | v, all | (v ^ (v >> 63)))),
    );
    let candidates = if signs < 0 {
        [DType::I8, DType::I16, DType::I32]
    } else {
        [DType::U8, DType::U16, DType::U32]
    };
    candidates.into_iter().find(|dtype| dtype.holds(Scalar::Int(magnitudes))).unwrap_or(DType::I64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::on_every_path;

    #[test]
    fn a_misfit_is_found_at_every_position_of_every_length() {
        on_every_path(|| {
            for len in 0..70 {
                let mut source: Vec<i64> = (0..len).map(|i| i - 30).collect();
                let mut out = vec![0_i8; source.len()];
                assert_eq!(convert(&source, &mut out), Ok(()));
                assert!(out.iter().zip(&source).all(|(&a, &b)| i64::from(a) == b));
                for at in (0..source.len()).rev() {
                    source[at] = 128 + i64::try_from(at).unwrap();
                    assert_eq!(convert(&source, &mut out), Err(Scalar::Int(source[at])));
                }
            }
        });
    }

    #[test]
    fn the_narrowest_type_changes_exactly_at_its_limits() {
        on_every_path(|| {
            assert_eq!(narrowest(&[0, 255]), DType::U8);
            assert_eq!(narrowest(&[256]), DType::U16);
            assert_eq!(narrowest(&[-128, 127]), DType::I8);
            assert_eq!(narrowest(&[-129]), DType::I16);
            assert_eq!(narrowest(&[-100, 32_768]), DType::I32);
            assert_eq!(narrowest(&[1 << 32]), DType::I64);
            assert_eq!(narrowest(&[i64::MIN]), DType::I64);
        });
    }
}
