//! Finds a marker among tokens, however its text was split into them.

use std::ops::Range;
use std::sync::Arc;

use super::Token;
use crate::{Error, Result};

/// The bytes of every token.
#[derive(Default)]
pub struct Spelling {
    bytes: Vec<u8>,
    places: Vec<Range<usize>>,
}

impl Spelling {
    /// Spells the next id.
    pub fn push(&mut self, token: &[u8]) {
        self.places.push(self.bytes.len()..self.bytes.len() + token.len());
        self.bytes.extend_from_slice(token);
    }

    /// The bytes of each id in turn.
    pub(super) fn tokens(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.places.len()).map(|id| self.of(id))
    }

    /// An id beyond the vocabulary is spelt with a byte that no text has.
    fn of(&self, id: usize) -> &[u8] {
        self.places.get(id).map_or(&[0xFF], |place| &self.bytes[place.clone()])
    }
}

pub enum Marker {
    Ids(Vec<i64>),
    Text(Text),
}

pub struct Text {
    spelling: Arc<Spelling>,
    bytes: Vec<u8>,
    /// The position of the marker's byte that the fewest tokens have.
    anchor: usize,
    /// For each id, whether it has that byte. Every other token costs the search one look-up.
    pub(super) has_anchor: Vec<bool>,
}

impl Marker {
    pub fn text(spelling: Arc<Spelling>, bytes: &[u8]) -> Result<Self> {
        Text::new(spelling, bytes).map(Self::Text)
    }

    /// The first marker in `tokens`, searching from `from`.
    pub fn find<T: Token>(&self, tokens: &[T], from: usize) -> Option<Found> {
        match self {
            Self::Ids(ids) => {
                let is_marker = |run: &[T]| run.iter().zip(ids).all(|(&a, &b)| a.into() == b);
                let start =
                    from + tokens.get(from..)?.windows(ids.len().max(1)).position(is_marker)?;
                Some(Found { own: start..start + ids.len(), next: start + ids.len().max(1) })
            }
            Self::Text(text) => (from..tokens.len())
                .filter(|&at| text.has_anchor.get(tokens[at].index()) == Some(&true))
                .find_map(|at| text.match_at(tokens, at)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    /// The tokens that hold nothing but the marker and whitespace. One that holds the marker's
    /// edge and other text too belongs to that text.
    pub own: Range<usize>,
    /// Where to look for the next marker.
    pub next: usize,
}

impl Text {
    pub(super) fn new(spelling: Arc<Spelling>, bytes: &[u8]) -> Result<Self> {
        let mut counts = [0_usize; 256];
        spelling.bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        let anchor = (0..bytes.len())
            .min_by_key(|&at| counts[usize::from(bytes[at])])
            .ok_or_else(|| Error::Batch("a template must not be empty".into()))?;
        let has_anchor = spelling.tokens().map(|token| token.contains(&bytes[anchor])).collect();
        Ok(Self { spelling, bytes: bytes.to_vec(), anchor, has_anchor })
    }

    /// The marker, if the token at `at` holds its anchor.
    pub(super) fn match_at<T: Token>(&self, tokens: &[T], at: usize) -> Option<Found> {
        let spell = |token: &T| self.spelling.of(token.index());
        let here = spell(&tokens[at]);
        let (head, tail) = self.bytes.split_at(self.anchor);
        (0..here.len()).filter(|&i| here[i] == tail[0]).find_map(|i| {
            let after = [&here[i..]].into_iter().chain(tokens[at + 1..].iter().map(spell));
            let forwards = reach(tail.iter(), after.map(|piece| piece.iter()))?;
            let before = [&here[..i]].into_iter().chain(tokens[..at].iter().rev().map(spell));
            let backwards = reach(head.iter().rev(), before.map(|piece| piece.iter().rev()))?;
            let end = at + forwards;
            Some(Found { own: (at + 1 - backwards).min(end)..end, next: at + 1 })
        })
    }
}

/// If `pieces` begin with `wanted`: how many it takes, less a last one that goes on with text.
fn reach<'a>(
    wanted: impl Iterator<Item = &'a u8>,
    pieces: impl Iterator<Item = impl Iterator<Item = &'a u8>>,
) -> Option<usize> {
    let mut wanted = wanted.peekable();
    for (count, mut piece) in pieces.enumerate() {
        while let Some(&byte) = wanted.peek() {
            match piece.next() {
                Some(found) if found == byte => wanted.next(),
                Some(_) => return None,
                None => break,
            };
        }
        if wanted.peek().is_none() {
            return Some(count + usize::from(piece.all(u8::is_ascii_whitespace)));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_tokens(pieces: &[&str], marker: &str) -> Option<Range<usize>> {
        let mut spelling = Spelling::default();
        for piece in pieces {
            spelling.push(piece.as_bytes());
        }
        let tokens: Vec<i64> = (0..).take(pieces.len()).collect();
        let marker = Marker::text(Arc::new(spelling), marker.as_bytes()).unwrap();
        marker.find(&tokens, 0).map(|found| found.own)
    }

    #[test]
    fn a_marker_is_found_under_every_way_of_splitting_it() {
        let text = "## A:";
        for cuts in 0..1 << (text.len() - 1) {
            let mut pieces = vec!["#", "x"];
            let mut start = 0;
            for end in
                (1..=text.len()).filter(|end| *end == text.len() || cuts >> (end - 1) & 1 == 1)
            {
                pieces.push(&text[start..end]);
                start = end;
            }
            pieces.push("yes");
            assert_eq!(own_tokens(&pieces, text), Some(2..pieces.len() - 1), "{pieces:?}");
        }
    }

    #[test]
    fn a_token_shared_with_text_belongs_to_the_text() {
        assert_eq!(own_tokens(&["so.\n", "A", ":", " yes"], "\nA: "), Some(1..3));
        assert_eq!(own_tokens(&["so", " A", ":\n", "yes"], "A:"), Some(1..3));
        assert_eq!(own_tokens(&["so", " A", ";"], "A:"), None);
    }
}
