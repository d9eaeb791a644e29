//! Which tokens may be targets, and how they group into words.

use std::ops::Range;

use super::{Documents, Token, Vocabulary};

/// Where the boundaries between words come from.
#[derive(Clone, Copy)]
pub enum WordBreaks<'a, T> {
    /// Every token is a word.
    Tokens,
    /// Neighbours with one id are one word. A negative id belongs to none.
    WordIds(&'a [T]),
    /// A token that starts where the last one ended continues its word. Two values per position.
    Offsets(&'a [T]),
    /// The vocabulary's own markers.
    Markers,
}

pub struct Words<'a, T> {
    pub documents: &'a Documents<'a, T>,
    pub vocabulary: Vocabulary<'a>,
    /// The rows' `special_tokens_mask`.
    pub special: Option<&'a [T]>,
    pub breaks: WordBreaks<'a, T>,
}

impl<T: Token> Words<'_, T> {
    #[inline]
    pub fn is_ordinary(&self, ids: &[T], at: usize) -> bool {
        !self.vocabulary.has(ids[at], Vocabulary::SPECIAL)
            && self.documents.attends(at)
            && self.special.is_none_or(|mask| mask[at] == T::zeroed())
            && !matches!(self.breaks, WordBreaks::WordIds(words) if words[at] < T::zeroed())
    }

    /// Whether no boundary lies between `at` and the position before it.
    #[inline]
    fn is_joined(&self, ids: &[T], at: usize) -> bool {
        match self.breaks {
            WordBreaks::Tokens => false,
            WordBreaks::WordIds(words) => words[at] == words[at - 1],
            WordBreaks::Offsets(offsets) => offsets[2 * at] == offsets[2 * at - 1],
            WordBreaks::Markers => {
                self.vocabulary.has(ids[at], Vocabulary::CONTINUES)
                    && !self.vocabulary.has(ids[at - 1], Vocabulary::ENDS_WORD)
            }
        }
    }

    /// The word that starts at `at` among `tokens`; empty if none starts there.
    #[inline]
    pub fn starting_at(&self, ids: &[T], tokens: &Range<usize>, at: usize) -> Range<usize> {
        let is_inside =
            at > tokens.start && self.is_joined(ids, at) && self.is_ordinary(ids, at - 1);
        if is_inside || !self.is_ordinary(ids, at) {
            return at..at;
        }
        let mut end = at + 1;
        while end < tokens.end && self.is_joined(ids, end) && self.is_ordinary(ids, end) {
            end += 1;
        }
        at..end
    }
}
