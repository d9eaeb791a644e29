//! Finds another role's turn, such as a tool's, among the tokens that were labelled as replies.

use std::sync::Arc;

use super::Token;
use super::markers::{Spelling, Text};
use crate::Result;

/// What shows that a reply is over: a marker of another role, or words after an EOS.
pub struct OtherTurns {
    markers: Vec<Text>,
    /// For each id, whether it may be part of a marker. The search skips other ids with one look-up.
    may_be_in_marker: Vec<bool>,
    /// For each id, whether it is text with a letter or a digit, and no special token.
    is_word: Vec<bool>,
}

impl OtherTurns {
    pub fn new(spelling: &Arc<Spelling>, markers: &[&[u8]], special: &[usize]) -> Result<Self> {
        let markers = markers.iter().map(|bytes| Text::new(spelling.clone(), bytes));
        let markers = markers.collect::<Result<Vec<_>>>()?;
        let has_word = |token: &[u8]| {
            token.utf8_chunks().any(|chunk| chunk.valid().chars().any(char::is_alphanumeric))
        };
        let mut is_word: Vec<bool> = spelling.tokens().map(has_word).collect();
        for &id in special {
            if let Some(flag) = is_word.get_mut(id) {
                *flag = false;
            }
        }
        let may_be_in_marker = |id| markers.iter().any(|marker: &Text| marker.has_anchor[id]);
        Ok(Self {
            may_be_in_marker: (0..is_word.len()).map(may_be_in_marker).collect(),
            markers,
            is_word,
        })
    }

    /// Where the first such turn begins among a document's labels.
    ///
    /// A marker counts only if a label follows it, since some models end a reply with the next
    /// role's token.
    pub fn find<T: Token>(&self, labels: &[T], eos: Option<T>, ignore: T) -> Option<usize> {
        let holds = |table: &[bool], label: T| table.get(label.index()) == Some(&true);
        let may_be_in_marker =
            |&at: &usize| Some(labels[at]) == eos || holds(&self.may_be_in_marker, labels[at]);
        // The search for words after an EOS never reads a label twice.
        let mut searched = 0;
        (0..labels.len()).filter(may_be_in_marker).find_map(|at| {
            if Some(labels[at]) == eos && at >= searched {
                let rest = labels[at..].iter().take_while(|&&label| label != ignore);
                searched = at + rest.clone().count();
                if rest.skip(1).any(|&label| holds(&self.is_word, label)) {
                    return Some(at + 1);
                }
            }
            let mut found = self.markers.iter().filter_map(|marker| marker.match_at(labels, at));
            let is_followed = |end: usize| labels.get(end).is_some_and(|&label| label != ignore);
            found.find(|found| is_followed(found.own.end)).map(|found| found.own.start)
        })
    }
}
