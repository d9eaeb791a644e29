//! Finds the documents in a flat run of tokens, and the shards that hold a part of that run.

use std::ops::Range;

use crate::Result;
use crate::error::{try_push, try_reserve};
use crate::simd::vectorized;

const BLOCK: usize = 64;

/// Appends the position after each `eos` to `ends`, counting from `first`.
pub fn document_ends<T: Copy + PartialEq>(
    tokens: &[T],
    eos: T,
    first: i64,
    ends: &mut Vec<i64>,
) -> Result<()> {
    let (blocks, rest) = tokens.as_chunks::<BLOCK>();
    vectorized(
        #[inline(always)]
        || {
            let mut end = first + 1;
            for block in blocks {
                if block.iter().fold(false, |found, &token| found | (token == eos)) {
                    try_reserve(ends, BLOCK)?;
                    let mut hits = hits(block, eos);
                    while hits != 0 {
                        ends.push(end + i64::from(hits.trailing_zeros()));
                        hits &= hits - 1;
                    }
                }
                end += 64;
            }
            let mut found = rest.iter().zip(end..).filter(|(token, _)| **token == eos);
            found.try_for_each(|(_, end)| try_push(ends, end))
        },
    )
}

/// A bit for each token, which is set if it is `eos`.
#[inline(always)]
fn hits<T: Copy + PartialEq>(block: &[T; BLOCK], eos: T) -> u64 {
    /// Multiplying by it moves the lowest bit of each byte into the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut flags = [0; BLOCK];
    for (flag, &token) in flags.iter_mut().zip(block) {
        *flag = u8::from(token == eos);
    }
    let bytes = flags.as_chunks::<8>().0.iter().rev();
    bytes.fold(0, |hits, &eight| hits << 8 | u64::from_le_bytes(eight).wrapping_mul(GATHER) >> 56)
}

/// Appends the lengths of the documents in a window. Its first and last may be parts of one.
///
/// `marker` is the last token of each document or, with `is_bos`, the first.
pub fn document_lengths<T: Copy + PartialEq>(
    window: &[T],
    marker: T,
    is_bos: bool,
    lengths: &mut Vec<i64>,
) -> Result<()> {
    // Leaving out the first token moves each boundary from after its marker to before it.
    let split = if is_bos { window.split_first() } else { window.split_last() };
    let Some((_, searched)) = split else { return Ok(()) };
    let first = lengths.len();
    document_ends(searched, marker, 0, lengths)?;
    try_push(lengths, i64::try_from(window.len()).expect("a slice has under 2^63 items"))?;
    for at in (first + 1..lengths.len()).rev() {
        lengths[at] -= lengths[at - 1];
    }
    Ok(())
}

/// The shards that hold `tokens`, each with its own range of them.
///
/// `starts` has the position of each shard's first token, and then the number of all tokens.
pub fn shard_ranges(
    starts: &[usize],
    tokens: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let first = starts.partition_point(|&start| start <= tokens.start).saturating_sub(1);
    let shards = (first..).zip(starts[first..].windows(2));
    shards.take_while(move |(_, ends)| ends[0] < tokens.end).map(move |(shard, ends)| {
        (shard, tokens.start.saturating_sub(ends[0])..tokens.end.min(ends[1]) - ends[0])
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rng::Rng;
    use crate::simd::on_every_path;

    #[test]
    fn the_ends_are_those_that_a_plain_search_finds() {
        on_every_path(|| {
            let mut rng = Rng::new([1, 2], [3, 4]);
            for (len, kinds) in (0..300).flat_map(|len| [1, 3, 100].map(|kinds| (len, kinds))) {
                let tokens: Vec<_> = (0..len).map(|_| rng.below(kinds)).collect();
                let mut ends = Vec::new();
                document_ends(&tokens, 0, 1 << 40, &mut ends).unwrap();
                let found = tokens.iter().zip((1 << 40) + 1..).filter(|(token, _)| **token == 0);
                assert!(ends.into_iter().eq(found.map(|(_, end)| end)));
            }
        });
    }

    #[test]
    fn a_window_ends_its_last_document_with_or_without_an_eos() {
        let mut lengths = Vec::new();
        for window in [&[7, 0, 0, 7, 7][..], &[7, 7, 0], &[0], &[]] {
            document_lengths(window, 0_u16, false, &mut lengths).unwrap();
        }
        assert_eq!(lengths, [2, 1, 2, 3, 1]);
    }

    #[test]
    fn a_window_begins_its_first_document_with_or_without_a_bos() {
        let mut lengths = Vec::new();
        for window in [&[7, 0, 0, 7, 7][..], &[0, 7, 7, 0], &[0], &[]] {
            document_lengths(window, 0_u16, true, &mut lengths).unwrap();
        }
        assert_eq!(lengths, [1, 1, 3, 3, 1, 1]);
    }

    #[test]
    fn the_ranges_of_the_shards_make_up_any_range_of_tokens() {
        let starts = [0, 0, 3, 4, 4, 9];
        for tokens in (0..=9).flat_map(|end| (0..=end).map(move |start| start..end)) {
            let found = shard_ranges(&starts, tokens.clone()).flat_map(|(shard, range)| {
                assert!(starts[shard] + range.end <= starts[shard + 1]);
                range.map(move |at| starts[shard] + at)
            });
            assert!(found.eq(tokens));
        }
    }
}
