//! Finds a batch's unique tokens, and the keys that each of them attends to.
//!
//! A *position* is `row × width + column`, and a *slot* is a place among the unique tokens. A
//! *sequence* is a row's kept positions, or those of one document if the row is a pack.

use std::ops::Range;

use crate::error::{try_push, try_vec, try_zeros};
use crate::{Error, Result};

/// Each slice runs over the positions.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// Whether the position is computed.
    pub kept: &'a [u8],
    /// Whether a row or a document starts there.
    pub starts: &'a [u8],
    /// The same number of values for each position. Sequences share the tokens up to which all
    /// of these agree. Without any, nothing is shared and the tokens keep their order.
    pub features: &'a [i64],
}

/// A *segment* is the part of a sequence that no earlier segment has. Its tokens are queries in
/// consecutive slots, and its keys are the whole sequence, so they end with those queries.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct TokenPlan {
    /// For each slot, the position that is copied there.
    pub sources: Vec<usize>,
    /// For each position, the slot that has its token. One that is not kept gets any slot.
    pub slots: Vec<usize>,
    /// The positions of each segment's keys, one segment after another.
    pub keys: Vec<usize>,
    /// Where each segment starts among the slots, and where the last one ends.
    pub query_offsets: Vec<usize>,
    /// Likewise among the `keys`.
    pub key_offsets: Vec<usize>,
}

pub fn plan_tokens(batch: Batch<'_>) -> Result<TokenPlan> {
    let count = batch.kept.len();
    if batch.starts.len() != count || !batch.features.len().is_multiple_of(count) {
        return Err(Error::Batch("the columns to compact differ in shape".into()));
    }
    let depth = batch.features.len() / count.max(1);
    let (positions, mut sequences) = sequences(batch)?;
    let features = |sequence: &Range<usize>| {
        positions[sequence.clone()].iter().map(|&at| &batch.features[at * depth..][..depth])
    };
    // In sorted order, a sequence shares no more with any earlier one than with the one before it.
    if depth > 0 {
        sequences.sort_by(|a, b| features(a).cmp(features(b)));
    }

    let mut plan = TokenPlan {
        sources: try_vec(positions.len())?,
        slots: try_zeros(count)?,
        keys: try_vec(positions.len())?,
        query_offsets: vec![0],
        key_offsets: vec![0],
    };
    let mut previous = 0..0;
    for sequence in sequences {
        let pairs = features(&previous).zip(features(&sequence));
        let shared = pairs.take_while(|(a, b)| depth > 0 && a == b).count();
        plan.add(&positions[sequence.clone()], &positions[previous][..shared])?;
        previous = sequence;
    }
    // A gradient is added to its slot, and a GPU is slow to add many to the same one.
    let unique = plan.sources.len().max(1);
    for at in (0..count).filter(|&at| batch.kept[at] == 0) {
        plan.slots[at] = at % unique;
    }
    Ok(plan)
}

impl TokenPlan {
    /// `prefix` has the positions of earlier tokens that the sequence starts with.
    fn add(&mut self, sequence: &[usize], prefix: &[usize]) -> Result<()> {
        for (&at, &earlier) in sequence.iter().zip(prefix) {
            self.slots[at] = self.slots[earlier];
        }
        if sequence.len() == prefix.len() {
            return Ok(());
        }
        for &at in &sequence[prefix.len()..] {
            self.slots[at] = self.sources.len();
            self.sources.push(at);
        }
        self.keys.extend(sequence);
        try_push(&mut self.query_offsets, self.sources.len())?;
        try_push(&mut self.key_offsets, self.keys.len())
    }
}

/// The kept positions, and the range of them that each sequence has.
fn sequences(batch: Batch<'_>) -> Result<(Vec<usize>, Vec<Range<usize>>)> {
    let (mut positions, mut sequences, mut start) = (try_vec(batch.kept.len())?, Vec::new(), 0);
    for (at, &is_kept) in batch.kept.iter().enumerate() {
        if is_kept != 0 {
            positions.push(at);
        }
        let is_last = batch.starts.get(at + 1).is_none_or(|&starts| starts != 0);
        if is_last && positions.len() > start {
            try_push(&mut sequences, start..positions.len())?;
            start = positions.len();
        }
    }
    Ok((positions, sequences))
}
