//! Masked language modelling, by token or by word.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::words::{WordBreaks, Words};
use super::{Draws, Token};
use crate::Result;
use crate::error::try_vec;
use crate::rng::{Chance, Rng, ones};
use crate::simd::fill;

/// How a document's targets are chosen.
#[derive(Clone, Copy)]
pub enum Selection<'a, T> {
    /// Each word by itself.
    Independent(Chance),
    /// BERT's: words in random order, as long as they fit a share of the document's length.
    /// `joined` lists, in equal parts for each document, further positions that continue a word.
    Budget { share: f64, joined: &'a [T] },
}

/// BERT's cap on a document's budget.
const MAX_BUDGET: usize = 512;

/// What becomes of a target in the input. It stays as it is with the chance that is left.
#[derive(Clone, Copy)]
pub struct Corruption<T> {
    pub mask_id: T,
    pub masked: Chance,
    pub random_if_unmasked: Chance,
}

/// Corrupts the targets in `ids`, and gives only them a label. A document gets `at_least` that many
/// targets, if it has the ordinary tokens.
pub fn mask<T: Token>(
    words: &Words<T>,
    (selection, at_least): (Selection<T>, usize),
    corruption: Corruption<T>,
    draws: Draws,
    ids: &mut [T],
    labels: &mut [T],
) -> Result<()> {
    let documents = words.documents;
    let mut targets = try_vec(documents.placement.width())?;
    let mut filled = 0;
    let count = documents.placement.documents().count();
    let mut row_before = None;
    for (number, (document, tokens)) in documents.iter().enumerate() {
        let mut rng = draws.for_document(number, &ids[tokens.clone()])?;
        // Words are told apart by their ids, so all are chosen before any is corrupted.
        targets.clear();
        match selection {
            Selection::Independent(chance) => {
                choose_independently(words, ids, &tokens, chance, &mut rng, &mut targets);
            }
            Selection::Budget { share, joined } => {
                // Positions count from the row's start, but in a pack from the document's.
                let is_first = row_before.replace(document.row) != Some(document.row);
                let offset = if is_first { document.offset } else { 0 };
                let (part, position) =
                    (joined.len() / count, |at| at - document.place.start + offset);
                let all =
                    all_words(words, ids, &tokens, &joined[number * part..][..part], position)?;
                spend(all, budget(tokens.len(), share), &mut rng, &mut targets);
            }
        }
        top_up(words, ids, &tokens, at_least, &mut rng, &mut targets)?;
        fill(&mut labels[filled..tokens.end], T::IGNORE);
        filled = tokens.end;
        corruption.apply(&targets, words.vocabulary.ordinary, &mut rng, ids, labels)?;
    }
    fill(&mut labels[filled..], T::IGNORE);
    Ok(())
}

impl<T: Token> Corruption<T> {
    /// Decides for 64 targets at once, so that no branch depends on a draw.
    fn apply(
        &self,
        targets: &[usize],
        ordinary: &[u32],
        rng: &mut Rng,
        ids: &mut [T],
        labels: &mut [T],
    ) -> Result<()> {
        for group in targets.chunks(64) {
            let masked = rng.bits(self.masked, group.len());
            for (nth, &at) in group.iter().enumerate() {
                labels[at] = ids[at];
                ids[at] = select_unpredictable(masked >> nth & 1 == 1, self.mask_id, ids[at]);
            }
            for nth in ones(rng.bits(self.random_if_unmasked, group.len()) & !masked) {
                if let Some(&id) = ordinary.get(rng.below(ordinary.len())) {
                    ids[group[nth]] = T::from_id(id.into())?;
                }
            }
        }
        Ok(())
    }
}

/// Draws for every position and keeps the hits that start a word, so only the hits are looked at.
fn choose_independently<T: Token>(
    words: &Words<T>,
    ids: &[T],
    tokens: &Range<usize>,
    chance: Chance,
    rng: &mut Rng,
    targets: &mut Vec<usize>,
) {
    for start in tokens.clone().step_by(64) {
        let hits = ones(rng.bits(chance, (tokens.end - start).min(64))).map(|nth| start + nth);
        if let WordBreaks::Tokens = words.breaks {
            targets.extend(hits.filter(|&at| words.is_ordinary(ids, at)));
        } else {
            hits.for_each(|at| targets.extend(words.starting_at(ids, tokens, at)));
        }
    }
}

/// Adds words to `targets` until there are `at_least` of them, or no word is left.
fn top_up<T: Token>(
    words: &Words<T>,
    ids: &[T],
    tokens: &Range<usize>,
    at_least: usize,
    rng: &mut Rng,
    targets: &mut Vec<usize>,
) -> Result<()> {
    if targets.len() >= at_least {
        return Ok(());
    }
    targets.sort_unstable();
    let mut spare = try_vec(tokens.len())?;
    let unchosen = tokens.clone().filter(|at| targets.binary_search(at).is_err());
    spare.extend(unchosen.map(|at| words.starting_at(ids, tokens, at)).filter(|w| !w.is_empty()));
    for at in 0..spare.len() {
        if targets.len() >= at_least {
            break;
        }
        rng.pick(&mut spare, at);
        targets.extend(spare[at].clone());
    }
    Ok(())
}

fn all_words<T: Token>(
    words: &Words<T>,
    ids: &[T],
    tokens: &Range<usize>,
    joined: &[T],
    position: impl Fn(usize) -> usize,
) -> Result<Vec<Range<usize>>> {
    let mut continuing = try_vec(joined.len())?;
    continuing.extend(joined.iter().map(|position| position.index()));
    continuing.sort_unstable();
    let mut all: Vec<Range<usize>> = try_vec(tokens.len())?;
    for word in tokens.clone().map(|at| words.starting_at(ids, tokens, at)) {
        let continues = || continuing.binary_search(&position(word.start)).is_ok();
        match all.last_mut() {
            _ if word.is_empty() => {}
            Some(last) if last.end == word.start && continues() => last.end = word.end,
            _ => all.push(word),
        }
    }
    Ok(all)
}

#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, clippy::cast_precision_loss)]
fn budget(length: usize, share: f64) -> usize {
    ((length as f64 * share).round_ties_even() as usize).clamp(1, MAX_BUDGET)
}

fn spend(mut words: Vec<Range<usize>>, budget: usize, rng: &mut Rng, targets: &mut Vec<usize>) {
    for at in 0..words.len() {
        if targets.len() == budget {
            break;
        }
        rng.pick(&mut words, at);
        if targets.len() + words[at].len() <= budget {
            targets.extend(words[at].clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Documents, Vocabulary};
    use super::*;
    use crate::placement::Placement;

    fn labels_of(
        ids: &[i64],
        breaks: WordBreaks<i64>,
        selection: (Selection<i64>, usize),
    ) -> Vec<i64> {
        let placement = Placement::stacked("ids", 1, ids.len()).unwrap();
        let documents = &Documents::new(&placement, None).unwrap();
        let flags = [Vocabulary::SPECIAL, 0, Vocabulary::CONTINUES];
        let vocabulary = Vocabulary { flags: &flags, ordinary: &[1, 2] };
        let words = Words { documents, vocabulary, special: None, breaks };
        let always = Chance::new(1.0);
        let corruption = Corruption { mask_id: 9, masked: always, random_if_unmasked: always };
        let mut labels = vec![0; ids.len()];
        let draws = Draws { key: [1, 2], batch: Some(0) };
        mask(&words, selection, corruption, draws, &mut ids.to_vec(), &mut labels).unwrap();
        labels
    }

    #[test]
    fn certainty_chooses_every_ordinary_token_at_every_length() {
        let all = (Selection::Independent(Chance::new(1.0)), 0);
        for length in 0..200 {
            let ids: Vec<i64> = (0..length).map(|i| i % 4).collect();
            let expected: Vec<_> = ids.iter().map(|&id| if id == 0 { -100 } else { id }).collect();
            assert_eq!(labels_of(&ids, WordBreaks::Tokens, all), expected);
            assert_eq!(labels_of(&ids, WordBreaks::Markers, all), expected);
        }
    }

    #[test]
    fn topping_up_takes_a_whole_word() {
        let one = (Selection::Independent(Chance::new(0.0)), 1);
        assert_eq!(labels_of(&[0, 1, 2, 2, 0], WordBreaks::Markers, one), [-100, 1, 2, 2, -100]);
    }
}
