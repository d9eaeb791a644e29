//! Loss on an assistant's replies only.

use std::ops::Range;

use super::causal::hide;
use super::markers::{Found, Marker};
use super::{Documents, Token};
use crate::Result;
use crate::error::try_push;
use crate::simd::fill;

pub struct Replies<'a, T> {
    pub response: &'a Marker,
    /// Each starts a turn that gets no loss, and so ends a reply.
    pub instructions: &'a [&'a Marker],
    pub eos: Option<T>,
    pub ignore: T,
}

impl<T: Token> Replies<'_, T> {
    /// Gives the replies' tokens their labels. Returns the row and the tokens of each document that
    /// has no response marker.
    pub fn label(
        &self,
        documents: &Documents<T>,
        ids: &[T],
        labels: &mut [T],
    ) -> Result<Vec<(usize, Range<usize>)>> {
        let (mut unmarked, mut filled) = (Vec::new(), 0);
        for (document, tokens) in documents.iter() {
            fill(&mut labels[filled..tokens.end], self.ignore);
            filled = tokens.end;
            if !self.label_document(&ids[tokens.clone()], &mut labels[tokens.clone()]) {
                try_push(&mut unmarked, (document.row, tokens))?;
            } else if let Some(attention) = documents.attention {
                hide(&mut labels[tokens.clone()], &attention[tokens], self.ignore);
            }
        }
        fill(&mut labels[filled..], self.ignore);
        Ok(unmarked)
    }

    fn label_document(&self, tokens: &[T], labels: &mut [T]) -> bool {
        let mut current = self.response.find(tokens, 0);
        let is_marked = current.is_some();
        while let Some(Found { own, next }) = current {
            current = self.response.find(tokens, next.max(own.end));
            let limit = current.as_ref().map_or(tokens.len(), |found| found.own.start).max(own.end);
            let end = match (self.instructions, &current) {
                ([_, ..], _) => {
                    let reach = current.as_ref().map_or(tokens.len(), |found| found.own.end);
                    let turns =
                        self.instructions.iter().filter_map(|m| m.find(&tokens[..reach], own.end));
                    turns.map(|found| found.own.start).fold(limit, usize::min).max(own.end)
                }
                ([], None) => limit,
                // Only an EOS tells an earlier reply from the prompt that follows it.
                ([], Some(_)) => (own.end..limit)
                    .find(|&at| Some(tokens[at]) == self.eos)
                    .map_or(own.end, |eos| eos + 1),
            };
            labels[own.end..end].copy_from_slice(&tokens[own.end..end]);
        }
        is_marked
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::Placement;

    const X: i64 = -100;

    fn labels_of(ids: &[i64], instructions: &[&Marker]) -> Vec<i64> {
        let placement = Placement::stacked("ids", 1, ids.len()).unwrap();
        let documents = Documents::new(&placement, None).unwrap();
        let response = &Marker::Ids(vec![2]);
        let mut labels = vec![0; ids.len()];
        let replies = Replies { response, instructions, eos: Some(9), ignore: X };
        replies.label(&documents, ids, &mut labels).unwrap();
        labels
    }

    #[test]
    fn a_reply_ends_at_the_next_instruction() {
        let (user, tool) = (Marker::Ids(vec![1]), Marker::Ids(vec![3]));
        let labels = labels_of(&[1, 5, 2, 6, 1, 5, 2, 7, 9], &[&user]);
        assert_eq!(labels, [X, X, X, 6, X, X, X, 7, 9]);
        assert_eq!(labels_of(&[2, 6, 3, 5, 1, 5], &[&user, &tool]), [X, 6, X, X, X, X]);
    }

    #[test]
    fn without_instructions_an_earlier_reply_needs_an_eos() {
        assert_eq!(labels_of(&[2, 6, 9, 5, 2, 7], &[]), [X, 6, 9, X, X, 7]);
        assert_eq!(labels_of(&[2, 6, 5, 2, 7], &[]), [X, X, X, X, 7]);
    }
}
