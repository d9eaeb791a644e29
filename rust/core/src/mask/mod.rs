//! Training objectives. Each turns the ids of placed documents into a model's inputs and labels.

pub mod causal;
pub mod infilling;
pub mod markers;
pub mod masked_lm;
pub mod permutation;
pub mod replies;
pub mod spans;
pub mod turns;
pub mod words;

use std::ops::Range;

use crate::element::{Element, Scalar};
use crate::error::try_vec;
use crate::placement::{Document, Placement};
use crate::rng::Rng;
use crate::simd::vectorized;
use crate::{Error, Result};

/// The types that ids and labels have.
pub trait Token: Element + Ord + From<i32> + Into<i64> {
    /// The label that the loss skips.
    const IGNORE: Self;

    fn from_id(id: i64) -> Result<Self> {
        Self::from_scalar(Scalar::Int(id))
            .ok_or_else(|| Error::Batch(format!("token id {id} does not fit {}", Self::DTYPE)))
    }

    /// The id as an index into a table; out of range if it is negative.
    #[inline]
    fn index(self) -> usize {
        usize::try_from(self.into()).unwrap_or(usize::MAX)
    }
}

impl Token for i32 {
    const IGNORE: Self = -100;
}

impl Token for i64 {
    const IGNORE: Self = -100;
}

/// The documents of a batch, and which of their positions are real tokens.
pub struct Documents<'a, T> {
    pub placement: &'a Placement,
    attention: Option<&'a [T]>,
}

impl<'a, T: Token> Documents<'a, T> {
    pub fn new(placement: &'a Placement, attention: Option<&'a [T]>) -> Result<Self> {
        let documents = Self { placement, attention };
        attention.map_or(Ok(()), |mask| documents.check("attention_mask", mask))?;
        Ok(documents)
    }

    /// Refuses a column that does not have one value for each position.
    pub fn check<V>(&self, column: &str, values: &[V]) -> Result<()> {
        if values.len() == self.placement.dims().iter().product() {
            return Ok(());
        }
        Err(Error::column(column, "does not have one value for each of the input_ids"))
    }

    /// Each document, with its positions from its first token to its last. The two differ if its
    /// row came padded.
    pub fn iter(&self) -> impl Iterator<Item = (Document, Range<usize>)> {
        self.placement.documents().map(|document| {
            let Range { start, end } = document.place;
            let start = (start..end).find(|&at| self.attends(at)).unwrap_or(end);
            let end = (start..end).rfind(|&at| self.attends(at)).map_or(start, |last| last + 1);
            (document, start..end)
        })
    }

    pub fn attends_all(&self, range: Range<usize>) -> bool {
        self.attention.is_none_or(|mask| {
            vectorized(
                #[inline(always)]
                || mask[range].iter().map(|&flag| u64::from(flag == T::zeroed())).sum::<u64>() == 0,
            )
        })
    }

    #[inline]
    pub fn attends(&self, at: usize) -> bool {
        self.attention.is_none_or(|mask| mask[at] != T::zeroed())
    }
}

/// The random numbers of one batch.
#[derive(Clone, Copy, Debug)]
pub struct Draws {
    pub key: [u64; 2],
    /// The batch's number; `None` makes each document's numbers depend on its tokens instead.
    pub batch: Option<u64>,
}

impl Draws {
    #[allow(clippy::cast_possible_truncation)]
    pub fn for_document<T: Token>(self, number: usize, tokens: &[T]) -> Result<Rng> {
        if let Some(batch) = self.batch {
            return Ok(Rng::new(self.key, [number as u64, batch]));
        }
        // One spelling, whatever the dtype and the byte order.
        let mut words = try_vec(tokens.len())?;
        words.extend(tokens.iter().map(|&token| token.into().to_le()));
        let hash = xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice::<i64, u8>(&words));
        Ok(Rng::new(self.key, [hash as u64, (hash >> 64) as u64]))
    }
}

/// What masking knows of a tokenizer.
#[derive(Clone, Copy)]
pub struct Vocabulary<'a> {
    /// For each id, a union of the constants below.
    pub flags: &'a [u8],
    /// The ids that may replace a token at random.
    pub ordinary: &'a [u32],
}

impl Vocabulary<'_> {
    /// Never a target.
    pub const SPECIAL: u8 = 1;
    /// Belongs to the word before it.
    pub const CONTINUES: u8 = 2;
    /// The next token starts a word, marker or not.
    pub const ENDS_WORD: u8 = 4;

    /// Ids beyond the vocabulary are ordinary words; negative ones are placeholders.
    #[inline]
    pub fn has<T: Token>(&self, token: T, flag: u8) -> bool {
        let beyond = if token < T::zeroed() { Self::SPECIAL } else { 0 };
        self.flags.get(token.index()).copied().unwrap_or(beyond) & flag != 0
    }
}
