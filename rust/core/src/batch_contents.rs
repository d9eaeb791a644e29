//! Finds the documents, the padding and the labels in a finished batch, whoever collated it.

use std::borrow::Cow;
use std::ops::Range;

use crate::error::try_push;
use crate::simd::vectorized;
use crate::{Error, Result};

/// The columns of a batch, each with `width` values for each line.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub lines: usize,
    pub width: usize,
    pub ids: &'a [i64],
    /// 0 is padding. A new document begins where the nonzero value changes.
    pub mask: Option<&'a [i64]>,
    /// A document begins where a position is no greater than the one before.
    pub positions: Option<&'a [i64]>,
    /// A negative label means that the token has none.
    pub labels: Option<&'a [i64]>,
}

#[derive(Clone, Default)]
pub struct SpecialIds {
    pub pad: Option<i64>,
    pub mask: Option<i64>,
    /// Spaces and line breaks, which a chat template may put after its EOS.
    pub blank: Vec<i64>,
}

/// A line with no token has one empty document.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Document {
    pub line: usize,
    /// Its positions, from its first token to its last. The mask may hide some between them.
    pub span: Range<usize>,
    pub tokens: usize,
    pub labelled: usize,
    /// The last label that is not blank.
    pub last_label: Option<i64>,
}

#[derive(Debug, Default)]
pub struct Contents {
    pub documents: Vec<Document>,
    /// The tokens that are in a prefix which an earlier document has too.
    pub shared: usize,
    pub labels: LabelCounts,
}

/// Counts from which the batch's objective is inferred.
#[derive(Clone, Copy, Debug, Default)]
pub struct LabelCounts {
    pub all: usize,
    pub equal_to_id: usize,
    pub on_mask_token: usize,
    pub largest: i64,
}

pub fn contents(batch: Batch<'_>, special: &SpecialIds) -> Result<Contents> {
    let columns = [Some(batch.ids), batch.mask, batch.positions, batch.labels];
    if columns.iter().flatten().any(|column| column.len() != batch.lines * batch.width) {
        return Err(Error::Batch("the batch's columns differ in shape".into()));
    }
    let mut found = Contents::default();
    vectorized(
        #[inline(always)]
        || (0..batch.lines).try_for_each(|line| found.add_line(batch.line(line), line, special)),
    )?;
    found.shared = shared_tokens(&batch, &found.documents);
    Ok(found)
}

impl<'a> Batch<'a> {
    fn line(&self, line: usize) -> Self {
        let part = |column: &'a [i64]| &column[line * self.width..][..self.width];
        Self {
            lines: 1,
            width: self.width,
            ids: part(self.ids),
            mask: self.mask.map(part),
            positions: self.positions.map(part),
            labels: self.labels.map(part),
        }
    }

    /// The positions of a single line, without the padding at its edges.
    #[inline(always)]
    fn unpadded(&self, pad: Option<i64>) -> Range<usize> {
        let is_unlabelled = |at: usize| self.labels.is_none_or(|labels| labels[at] < 0);
        let is_pad = |at: usize| Some(self.ids[at]) == pad && is_unlabelled(at);
        let mut span = 0..self.width;
        if let Some(mask) = self.mask {
            span.end -= trailing_zeros(mask);
            span.start = mask[..span.end].iter().take_while(|&&value| value == 0).count();
        } else if self.positions.is_none() {
            span.end -= span.clone().rev().take_while(|&at| is_pad(at)).count();
            span.start = span.clone().take_while(|&at| is_pad(at)).count();
            return span;
        }
        // A pack's padding looks like one more document, of one repeated id and with no labels. It
        // is trimmed if that id is the pad id, or the 0 of collators that have no tokenizer.
        let Some(last) = span.clone().next_back() else { return span };
        let is_filler = |&at: &usize| self.ids[at] == self.ids[last] && is_unlabelled(at);
        let run = span.clone().rev().take_while(is_filler).last().unwrap_or(span.end);
        let start = (run.max(span.start + 1)..span.end).find(|&at| self.begins(at - 1, at));
        let start = start.filter(|&at| is_pad(at) || self.ids[at] == 0);
        span.start..start.unwrap_or(span.end)
    }

    /// Whether a document begins at `at`, after a token at `before`.
    #[inline(always)]
    fn begins(&self, before: usize, at: usize) -> bool {
        self.mask.is_some_and(|mask| mask[at] != mask[before])
            || self.positions.is_some_and(|positions| positions[at] <= positions[before])
    }

    /// The same as asking `begins` of every position, but vectorized.
    #[inline(always)]
    fn is_one_document(&self, span: &Range<usize>) -> bool {
        let pairs = |column: &'a [i64]| column[span.clone()].iter().zip(&column[span.start + 1..]);
        let inner = span.len() - 1;
        self.mask.is_none_or(|mask| pairs(mask).take(inner).fold(0, |x, (a, b)| x | (a ^ b)) == 0)
            && self
                .positions
                .is_none_or(|all| pairs(all).take(inner).fold(true, |x, (a, b)| x & (a < b)))
    }
}

#[inline(always)]
fn trailing_zeros(values: &[i64]) -> usize {
    let is_zero = |block: &&[i64]| block.iter().fold(0, |all, value| all | value) == 0;
    let blocks = 16 * values.rchunks_exact(16).take_while(is_zero).count();
    blocks + values[..values.len() - blocks].iter().rev().take_while(|&&value| value == 0).count()
}

impl Contents {
    #[inline(always)]
    fn add_line(&mut self, batch: Batch<'_>, line: usize, special: &SpecialIds) -> Result<()> {
        let span = batch.unpadded(special.pad);
        if span.is_empty() || batch.is_one_document(&span) {
            return self.add_document(batch, line, span.clone(), span.len(), special);
        }
        let (mut start, mut before, mut tokens) = (span.start, span.start, 1);
        for at in span.skip(1).filter(|&at| batch.mask.is_none_or(|mask| mask[at] != 0)) {
            if batch.begins(before, at) {
                self.add_document(batch, line, start..before + 1, tokens, special)?;
                (start, tokens) = (at, 0);
            }
            (before, tokens) = (at, tokens + 1);
        }
        self.add_document(batch, line, start..before + 1, tokens, special)
    }

    #[inline(always)]
    fn add_document(
        &mut self,
        batch: Batch<'_>,
        line: usize,
        span: Range<usize>,
        tokens: usize,
        special: &SpecialIds,
    ) -> Result<()> {
        let labels = batch.labels.map_or(&[][..], |labels| &labels[span.clone()]);
        let (mask_id, before) = (special.mask.unwrap_or(-1), self.labels.all);
        let mut counts = self.labels;
        for (&label, &id) in labels.iter().zip(&batch.ids[span.clone()]) {
            counts.all += usize::from(label >= 0);
            counts.equal_to_id += usize::from((label >= 0) & (label == id));
            counts.on_mask_token += usize::from((label >= 0) & (id == mask_id));
            counts.largest = counts.largest.max(label);
        }
        self.labels = counts;
        let last_label =
            labels.iter().copied().rfind(|label| *label >= 0 && !special.blank.contains(label));
        let labelled = counts.all - before;
        try_push(&mut self.documents, Document { line, span, tokens, labelled, last_label })
    }
}

fn shared_tokens(batch: &Batch<'_>, documents: &[Document]) -> usize {
    let ids = |one: &Document| {
        let line = batch.line(one.line);
        match line.mask.filter(|_| one.tokens < one.span.len()) {
            None => Cow::Borrowed(&line.ids[one.span.clone()]),
            Some(mask) => {
                one.span.clone().filter(|&at| mask[at] != 0).map(|at| line.ids[at]).collect()
            }
        }
    };
    let mut sorted: Vec<_> = documents.iter().map(ids).collect();
    // In sorted order, a document shares no more with any earlier one than with the one before it.
    sorted.sort_unstable();
    let common =
        |pair: &[Cow<[i64]>]| pair[0].iter().zip(&*pair[1]).take_while(|(a, b)| a == b).count();
    sorted.windows(2).map(common).sum()
}
