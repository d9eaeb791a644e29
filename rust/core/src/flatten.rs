//! Columns that describe rows joined end to end. `offsets` has each row's start, then the total.

use std::ops::Range;

use crate::element::{Element, Scalar};
use crate::simd::{fill, vectorized};

fn rows(offsets: &[usize]) -> impl Iterator<Item = Range<usize>> {
    offsets.windows(2).map(|pair| pair[0]..pair[1])
}

/// The model shifts labels by one, so a row's first token would be predicted from the row before.
pub fn hide_first_tokens<T: Copy>(labels: &mut [T], offsets: &[usize], separator: T) {
    for row in rows(offsets).filter(|row| !row.is_empty()) {
        labels[row.start] = separator;
    }
}

/// Counts each row's tokens from `first`. The caller has checked that `T` holds the last count.
pub fn positions<T: Element>(out: &mut [T], offsets: &[usize], first: i64) {
    let Some(longest) = rows(offsets).max_by_key(Range::len) else { return };
    for (slot, position) in out[longest.clone()].iter_mut().zip(first..) {
        *slot = T::from_scalar(Scalar::Int(position)).unwrap_or(T::zeroed());
    }
    for row in rows(offsets).filter(|row| *row != longest) {
        out.copy_within(longest.start..longest.start + row.len(), row.start);
    }
}

/// Gives each token the number of its row.
pub fn row_numbers(out: &mut [i32], offsets: &[usize]) {
    for (row, number) in rows(offsets).zip(0..) {
        fill(&mut out[row], number);
    }
}

/// The runs of a mask that are not zero.
pub fn real_runs(mask: &[i64]) -> impl Iterator<Item = Range<usize>> {
    let is_full = vectorized(
        #[inline(always)]
        || mask.iter().fold(true, |all, &flag| all & (flag != 0)),
    );
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + mask[end..].iter().position(|&flag| flag != 0)?;
        let gap = if is_full { None } else { mask[start..].iter().position(|&flag| flag == 0) };
        end = gap.map_or(mask.len(), |gap| start + gap);
        Some(start..end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::on_every_path;

    #[test]
    fn positions_restart_in_each_row() {
        let mut out = [0_i64; 6];
        positions(&mut out, &[0, 2, 5, 6], 2);
        assert_eq!(out, [2, 3, 2, 3, 4, 2]);
    }

    #[test]
    fn runs_cover_exactly_the_real_positions() {
        on_every_path(|| {
            for bits in 0..1 << 10 {
                let mask: Vec<i64> = (0..10).map(|i| bits >> i & 1).collect();
                let covered: Vec<_> = real_runs(&mask).flatten().collect();
                assert_eq!(covered, (0..10).filter(|&i| mask[i] != 0).collect::<Vec<_>>());
            }
        });
    }
}
