//! Loss on an assistant's replies only.

use super::causal::hide;
use super::markers::{Found, Marker};
use super::{Grid, Token};
use crate::simd::fill;
use crate::{Error, Result};

pub struct Replies<'a, T> {
    pub response: &'a Marker,
    pub instruction: Option<&'a Marker>,
    pub eos: Option<T>,
    pub ignore: T,
}

impl<T: Token> Replies<'_, T> {
    /// Gives the replies' tokens their labels. Returns the rows that have no response marker.
    pub fn label(&self, grid: &Grid<T>, ids: &[T], labels: &mut [T]) -> Result<Vec<usize>> {
        let mut unmarked = Vec::new();
        for row in 0..grid.rows() {
            let range = grid.tokens(row);
            fill(&mut labels[grid.line(row)], self.ignore);
            if !self.label_row(&ids[range.clone()], &mut labels[range.clone()]) {
                unmarked
                    .try_reserve(1)
                    .map_err(|_| Error::OutOfMemory(2 * size_of_val(&*unmarked)))?;
                unmarked.push(row);
            }
            if let Some(attention) = grid.attention {
                hide(&mut labels[range.clone()], &attention[range], self.ignore);
            }
        }
        Ok(unmarked)
    }

    fn label_row(&self, tokens: &[T], labels: &mut [T]) -> bool {
        let mut current = self.response.find(tokens, 0);
        let is_marked = current.is_some();
        while let Some(Found { own, next }) = current {
            current = self.response.find(tokens, next.max(own.end));
            let limit = current.as_ref().map_or(tokens.len(), |found| found.own.start).max(own.end);
            let end = match (self.instruction, &current) {
                (Some(instruction), _) => {
                    let reach = current.as_ref().map_or(tokens.len(), |found| found.own.end);
                    let found = instruction.find(&tokens[..reach], own.end);
                    found.map_or(limit, |found| found.own.start.clamp(own.end, limit))
                }
                (None, None) => limit,
                // Only an EOS tells an earlier reply from the prompt that follows it.
                (None, Some(_)) => (own.end..limit)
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

    const X: i64 = -100;

    fn labels_of(ids: &[i64], instruction: Option<&Marker>) -> Vec<i64> {
        let extents = [[0, ids.len()]];
        let grid = Grid::new(ids.len(), &extents, None).unwrap();
        let response = &Marker::Ids(vec![2]);
        let mut labels = vec![0; ids.len()];
        let replies = Replies { response, instruction, eos: Some(9), ignore: X };
        replies.label(&grid, ids, &mut labels).unwrap();
        labels
    }

    #[test]
    fn a_reply_ends_at_the_next_instruction() {
        let labels = labels_of(&[1, 5, 2, 6, 1, 5, 2, 7, 9], Some(&Marker::Ids(vec![1])));
        assert_eq!(labels, [X, X, X, 6, X, X, X, 7, 9]);
    }

    #[test]
    fn without_instructions_an_earlier_reply_needs_an_eos() {
        assert_eq!(labels_of(&[2, 6, 9, 5, 2, 7], None), [X, 6, 9, X, X, 7]);
        assert_eq!(labels_of(&[2, 6, 5, 2, 7], None), [X, X, X, X, 7]);
    }
}
