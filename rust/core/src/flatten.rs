//! Columns that describe rows joined end to end. `offsets` has each row's start, then the total.
//!
//! A batch may have several *lines* of one width. `ends` then has the count of tokens on each, and
//! `offsets` runs through all the lines, with the padding of each as one more row.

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

/// Numbers the rows of each line from 1. Padding is 0.
pub fn segment_ids(out: &mut [i32], offsets: &[usize], width: usize, ends: &[usize]) {
    let mut number = 0;
    for row in rows(offsets) {
        let (line, at) = (row.start / width, row.start % width);
        number = if at == 0 { 1 } else { number + 1 };
        fill(&mut out[row], if at < ends[line] { number } else { 0 });
    }
}

pub fn fill_padding<T: Copy>(out: &mut [T], width: usize, ends: &[usize], value: T) {
    for (line, &end) in out.chunks_exact_mut(width).zip(ends) {
        fill(&mut line[end..], value);
    }
}

/// An additive mask of shape (lines, width, width), in which a token sees only its own row.
///
/// Padding sees itself, since a softmax over nothing is NaN. Hidden is the least finite number and
/// not minus infinity, which some models multiply by zero.
pub fn block_mask(out: &mut [f32], offsets: &[usize], width: usize, is_causal: bool) {
    for row in rows(offsets) {
        let start = row.start % width;
        let queries = out[row.start * width..row.end * width].chunks_exact_mut(width);
        for (nth, keys) in queries.enumerate() {
            let end = start + if is_causal { nth + 1 } else { row.len() };
            fill(&mut keys[..start], f32::MIN);
            fill(&mut keys[start..end], 0.0);
            fill(&mut keys[end..], f32::MIN);
        }
    }
}

/// The places where a position is no greater than the one before it.
pub fn restarts(positions: &[i64]) -> impl Iterator<Item = usize> {
    positions.windows(2).enumerate().filter(|(_, pair)| pair[1] <= pair[0]).map(|(at, _)| at + 1)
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
    fn segments_count_from_one_on_each_line() {
        let mut out = [9; 9];
        segment_ids(&mut out, &[0, 1, 2, 3, 6, 7, 9], 3, &[2, 0, 3]);
        assert_eq!(out, [1, 2, 0, 0, 0, 0, 1, 2, 2]);
    }

    #[test]
    fn a_token_sees_only_its_own_row() {
        let row_of = [0, 0, 0, 1, 2, 3, 3, 3];
        on_every_path(|| {
            for is_causal in [true, false] {
                let mut out = [1.0; 32];
                block_mask(&mut out, &[0, 3, 4, 5, 8], 4, is_causal);
                for (at, value) in out.iter().enumerate() {
                    let (query, key) = (at / 4, at / 16 * 4 + at % 4);
                    let sees = row_of[query] == row_of[key] && (key <= query || !is_causal);
                    assert_eq!(value.to_bits(), if sees { 0 } else { f32::MIN.to_bits() });
                }
            }
        });
    }

    #[test]
    fn a_gap_in_the_positions_is_no_restart() {
        assert_eq!(restarts(&[7, 8, 0, 0, 1, 5]).collect::<Vec<_>>(), [2, 3]);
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
