//! T5's span corruption: kept and dropped spans alternate, and a sentinel stands for each drop.

use std::hint::select_unpredictable;

use super::{Documents, Draws, Token};
use crate::error::{try_collect, try_vec};
use crate::placement::Placement;
use crate::rng::{Rng, ones};
use crate::simd::vectorized;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Noise {
    pub density: f64,
    pub mean_span: f64,
}

/// How much of a document is dropped. It follows from its length alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    kept: usize,
    dropped: usize,
    spans: usize,
    /// 1 if the input and the labels end with EOS.
    eos: usize,
}

impl Counts {
    pub fn input_length(self) -> usize {
        self.kept + self.spans + self.eos
    }

    pub fn label_length(self) -> usize {
        self.dropped + self.spans + self.eos
    }
}

impl Noise {
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, clippy::cast_precision_loss)]
    pub fn counts(self, length: usize, ends_with_eos: bool) -> Counts {
        let eos = usize::from(ends_with_eos);
        let tokens = length.saturating_sub(eos);
        if tokens < 2 {
            return Counts { kept: tokens, dropped: 0, spans: 0, eos };
        }
        let round = |value: f64| value.round_ties_even() as usize;
        let dropped = round(tokens as f64 * self.density).clamp(1, tokens - 1);
        let kept = tokens - dropped;
        let spans = round(dropped as f64 / self.mean_span).clamp(1, dropped.min(kept));
        Counts { kept, dropped, spans, eos }
    }
}

pub struct SpanCorruption<'a, T> {
    pub noise: Noise,
    pub sentinels: &'a [T],
    pub eos: Option<T>,
    /// Whether a document that lacks a final EOS gets one.
    pub appends_eos: bool,
}

impl<T: Token> SpanCorruption<'_, T> {
    /// Checks every document, and says what becomes of it.
    pub fn plan(&self, documents: &Documents<T>, ids: &[T]) -> Result<Vec<Counts>> {
        let mut plan = try_vec(documents.placement.pieces().len())?;
        for (document, range) in documents.iter() {
            let refuse = |problem: String| Err(Error::cell(document.row, "input_ids", problem));
            let tokens = &ids[range.clone()];
            let has_eos = self.eos.is_some() && tokens.last() == self.eos.as_ref();
            let gains_eos = self.appends_eos && self.eos.is_some() && !has_eos && !range.is_empty();
            let length = tokens.len() + usize::from(gains_eos);
            let counts = self.noise.counts(length, has_eos || gains_eos);
            let Some(used) = self.sentinels.get(..counts.spans) else {
                return refuse(format!(
                    "{} tokens need {} sentinels, but the tokenizer has {}; \
                     shorten the row, or raise mean_span_length",
                    tokens.len(),
                    counts.spans,
                    self.sentinels.len()
                ));
            };
            if let Some(id) = first_among(tokens, used) {
                let id: i64 = id.into();
                return refuse(format!("already holds the sentinel {id}; remove it from the text"));
            }
            if !documents.attends_all(range) {
                return refuse("has padding between its tokens; remove it".into());
            }
            plan.push(counts);
        }
        Ok(plan)
    }

    /// Writes each document's input and labels where their placements, made from `plan`, have them.
    /// The padding is left to the caller.
    pub fn apply(
        &self,
        (documents, ids): (&Documents<T>, &[T]),
        plan: &[Counts],
        draws: Draws,
        (input_places, inputs): (&Placement, &mut [T]),
        (label_places, labels): (&Placement, &mut [T]),
    ) -> Result<()> {
        let longest = plan.iter().map(|counts| counts.kept.max(counts.dropped)).max().unwrap_or(0);
        let (mut kept, mut dropped) = (Splitter::new(longest)?, Splitter::new(longest)?);
        for (number, ((_, tokens), counts)) in documents.iter().zip(plan).enumerate() {
            let mut rng = draws.for_document(number, &ids[tokens.clone()])?;
            let mut rest = &ids[tokens][..counts.kept + counts.dropped];
            let mut inputs = &mut inputs[input_places.pieces()[number].place()];
            let mut labels = &mut labels[label_places.pieces()[number].place()];
            let kept = kept.split(counts.kept, counts.spans, &mut rng);
            let dropped = dropped.split(counts.dropped, counts.spans, &mut rng);
            for ((&kept, &dropped), &sentinel) in kept.iter().zip(dropped).zip(self.sentinels) {
                inputs = append(append_first(inputs, rest, kept), &[sentinel]);
                labels = append_first(append(labels, &[sentinel]), &rest[kept..], dropped);
                rest = &rest[kept + dropped..];
            }
            let eos = &self.eos.as_slice()[..counts.eos];
            append(append(inputs, rest), eos);
            append(labels, eos);
        }
        Ok(())
    }
}

#[inline]
fn append<'a, T: Copy>(out: &'a mut [T], tokens: &[T]) -> &'a mut [T] {
    let (head, tail) = out.split_at_mut(tokens.len());
    head.copy_from_slice(tokens);
    tail
}

/// Appends `tokens[..count]`. Spans are short and of random length, so a copy of just that many
/// would mispredict. Where there is room it copies a fixed block, and later spans overwrite the rest.
#[inline]
fn append_first<'a, T: Copy>(out: &'a mut [T], tokens: &[T], count: usize) -> &'a mut [T] {
    match (out.first_chunk_mut::<16>(), tokens.first_chunk()) {
        (Some(slots), Some(block)) if count <= 16 => *slots = *block,
        _ => out[..count].copy_from_slice(&tokens[..count]),
    }
    &mut out[count..]
}

/// The first of `tokens` that is in `set`. Nearly always none is even in the set's range.
fn first_among<T: Token>(tokens: &[T], set: &[T]) -> Option<T> {
    let (low, high) = (*set.iter().min()?, *set.iter().max()?);
    let any_in_range = vectorized(
        #[inline(always)]
        || {
            let gap =
                |id: T| id.into().wrapping_sub(low.into()) | high.into().wrapping_sub(id.into());
            // Outside the range, one of the two differences is negative.
            tokens.iter().fold(-1, |all, &id| all & gap(id)) >= 0
        },
    );
    any_in_range.then(|| tokens.iter().copied().find(|id| set.contains(id)))?
}

/// Splits totals of up to a given size, in memory that it reuses from row to row.
struct Splitter {
    /// Bit `i` ends a part at `i`. All are clear between calls.
    ends: Vec<u64>,
    lengths: Vec<usize>,
}

impl Splitter {
    fn new(most: usize) -> Result<Self> {
        Ok(Self {
            ends: try_collect(std::iter::repeat_n(0, most.div_ceil(64)))?,
            lengths: try_vec(most)?,
        })
    }

    /// `parts` positive lengths that add up to `total`, every such split being equally likely.
    fn split(&mut self, total: usize, parts: usize, rng: &mut Rng) -> &[usize] {
        let Self { ends, lengths } = self;
        lengths.clear();
        if parts == 0 {
            return lengths;
        }
        // Floyd's sampling of `parts - 1` cuts among the `total - 1` gaps.
        for last in total - parts..total - 1 {
            let gap = rng.below(last + 1);
            let gap = select_unpredictable(ends[gap / 64] >> (gap % 64) & 1 == 0, gap, last);
            ends[gap / 64] |= 1 << (gap % 64);
        }
        ends[(total - 1) / 64] |= 1 << ((total - 1) % 64);
        let mut start = 0;
        for (word, bits) in ends[..total.div_ceil(64)].iter_mut().enumerate() {
            for end in ones(std::mem::take(bits)).map(|nth| 64 * word + nth + 1) {
                lengths.push(end - start);
                start = end;
            }
        }
        lengths
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_split_is_equally_likely() {
        let mut rng = Rng::new([0, 0], [0, 0]);
        let (mut seen, mut splitter) = (HashMap::new(), Splitter::new(6).unwrap());
        for _ in 0..10_000 {
            *seen.entry(splitter.split(6, 3, &mut rng).to_vec()).or_insert(0) += 1;
        }
        assert_eq!(seen.len(), 10);
        for (lengths, count) in seen {
            assert_eq!(lengths.iter().sum::<usize>(), 6);
            assert!((880..1120).contains(&count), "{lengths:?}: {count}");
        }
    }

    #[test]
    fn t5s_published_lengths_follow() {
        let counts = Noise { density: 0.15, mean_span: 3.0 }.counts(569, true);
        assert_eq!((counts.input_length(), counts.label_length()), (512, 114));
    }
}
