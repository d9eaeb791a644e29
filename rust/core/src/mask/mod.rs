//! Training objectives. Each turns padded ids into a model's inputs and labels.

pub mod causal;
pub mod markers;
pub mod permutation;
pub mod replies;
pub mod spans;
pub mod tokens;
pub mod words;

use std::ops::Range;

use crate::element::{Element, Scalar};
use crate::error::try_vec;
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

/// Where the tokens are in a padded batch. Positions count from the start of the batch.
pub struct Grid<'a, T> {
    pub width: usize,
    extents: &'a [[usize; 2]],
    attention: Option<&'a [T]>,
}

impl<'a, T: Token> Grid<'a, T> {
    /// `extents` has the start and the end of each row within its `width`.
    pub fn new(
        width: usize,
        extents: &'a [[usize; 2]],
        attention: Option<&'a [T]>,
    ) -> Result<Self> {
        if extents.iter().any(|&[start, end]| start > end || end > width) {
            return Err(Error::Batch("a row reaches past the width of its batch".into()));
        }
        let grid = Self { width, extents, attention };
        attention.map_or(Ok(()), |mask| grid.check("attention_mask", mask))?;
        Ok(grid)
    }

    /// Refuses a column that does not have one value for each position.
    pub fn check<V>(&self, column: &str, values: &[V]) -> Result<()> {
        if Some(values.len()) == self.rows().checked_mul(self.width) {
            return Ok(());
        }
        Err(Error::column(column, "does not have one value for each of the input_ids"))
    }

    pub fn rows(&self) -> usize {
        self.extents.len()
    }

    /// All of a row's positions, padding included.
    pub fn line(&self, row: usize) -> Range<usize> {
        row * self.width..(row + 1) * self.width
    }

    /// A row as the user gave it, with any padding that it came with.
    pub fn given(&self, row: usize) -> Range<usize> {
        let [start, end] = self.extents[row];
        row * self.width + start..row * self.width + end
    }

    /// A row from its first token to its last.
    pub fn tokens(&self, row: usize) -> Range<usize> {
        let given = self.given(row);
        let start = given.clone().find(|&at| self.attends(at)).unwrap_or(given.end);
        start..(start..given.end).rfind(|&at| self.attends(at)).map_or(start, |last| last + 1)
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
    /// The batch's number; `None` makes each row's numbers depend on its tokens instead.
    pub batch: Option<u64>,
}

impl Draws {
    #[allow(clippy::cast_possible_truncation)]
    pub fn for_row<T: Token>(self, row: usize, tokens: &[T]) -> Result<Rng> {
        if let Some(batch) = self.batch {
            return Ok(Rng::new(self.key, [row as u64, batch]));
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
