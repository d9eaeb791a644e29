//! XLNet's permutation language modelling.

use super::words::Words;
use super::{Draws, Token};
use crate::error::try_collect;
use crate::simd::{fill, vectorized};
use crate::{Error, Result};

pub struct Permutation<T> {
    pub mask_id: T,
    /// A span's share of the stretch of tokens that it lies in; above 0 and at most 1.
    pub probability: f64,
    /// At least 1.
    pub max_span: usize,
}

/// The rank of an ordinary token that is no target: before all others.
const CONTEXT: i32 = -1;

impl<T: Token> Permutation<T> {
    /// Masks spans in `ids`, which have one document on each line. `hidden[line][i][j]` becomes 1
    /// where token `i` may not see token `j`.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, clippy::cast_precision_loss)]
    pub fn apply(
        &self,
        words: &Words<T>,
        draws: Draws,
        ids: &mut [T],
        labels: &mut [T],
        hidden: &mut [f32],
    ) -> Result<()> {
        let width = words.documents.placement.width();
        let half = width / 2;
        let last = i32::try_from(width).map_err(|_| Error::OutOfMemory(usize::MAX))?;
        let mut ranks = try_collect(0..last)?;
        let mut target_ranks = try_collect(0..last)?;
        fill(labels, T::IGNORE);
        let lines = hidden.chunks_exact_mut((width * width).max(1)).zip(words.documents.iter());
        for (number, (hidden, (_, tokens))) in lines.enumerate() {
            let line = number * width..(number + 1) * width;
            let mut rng = draws.for_document(number, &ids[tokens.clone()])?;
            let is_ordinary = |at: usize| tokens.contains(&at) && words.is_ordinary(ids, at);

            // A mask that depends on the tokens alone can't depend on the padding before them.
            let mut at = if draws.batch.is_some() { line.start } else { tokens.start };
            while at < tokens.end {
                let span = 1 + rng.below(self.max_span);
                let stretch = ((span as f64 / self.probability) as usize).max(span);
                let start = at.saturating_add(rng.below(stretch - span + 1));
                for target in start..start.saturating_add(span).min(tokens.end) {
                    if is_ordinary(target) {
                        labels[target] = ids[target];
                    }
                }
                at = at.saturating_add(stretch);
            }

            // Both halves share one order, so that memory reused from the first leaks nothing.
            ranks.iter_mut().zip(0..).for_each(|(slot, rank)| *slot = rank);
            for at in 0..half {
                rng.pick(&mut ranks[..half], at);
                ranks[half + at] = ranks[at] + last / 2;
            }
            for (i, at) in line.clone().enumerate() {
                let is_target = labels[at] != T::IGNORE;
                target_ranks[i] = if is_target { ranks[i] } else { CONTEXT - 1 };
                if !is_target && is_ordinary(at) {
                    ranks[i] = CONTEXT;
                }
            }
            for at in line.filter(|&at| labels[at] != T::IGNORE) {
                ids[at] = self.mask_id;
            }
            compare(&ranks, &target_ranks, hidden);
        }
        Ok(())
    }
}

/// A token may not see the targets that come with it or after it.
fn compare(ranks: &[i32], target_ranks: &[i32], hidden: &mut [f32]) {
    vectorized(
        #[inline(always)]
        || {
            for (line, &rank) in hidden.chunks_exact_mut(ranks.len()).zip(ranks) {
                for (slot, &other) in line.iter_mut().zip(target_ranks) {
                    *slot = if rank <= other { 1.0 } else { 0.0 };
                }
            }
        },
    );
}

/// Fills `out` with identity matrices of this width.
pub fn identities(out: &mut [f32], width: usize) {
    for (line, at) in out.chunks_exact_mut(width.max(1)).zip((0..width).cycle()) {
        fill(line, 0.0);
        line[at] = 1.0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::on_every_path;

    #[test]
    fn comparison_equals_its_definition() {
        on_every_path(|| {
            let ranks: Vec<i32> = (0..37).map(|i| i * 7 % 11 - 1).collect();
            let targets: Vec<i32> = (0..37).map(|i| i * 5 % 13 - 2).collect();
            let mut hidden = vec![9.0; 37 * 37];
            compare(&ranks, &targets, &mut hidden);
            let pairs = ranks.iter().flat_map(|a| targets.iter().map(move |b| f32::from(a <= b)));
            assert_eq!(hidden, pairs.collect::<Vec<_>>());
        });
    }
}
