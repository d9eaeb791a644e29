//! From rows and their marks to documents, lines and boundaries, against a list of tokens.

use std::convert::Infallible;

use fastcollate_core::boundaries::{Boundaries, hide_first_tokens};
use fastcollate_core::documents::{Cut, Marks, split};
use fastcollate_core::placement::{Lines, Placement, Side};
use fastcollate_core::width::{Padding, Width};

use crate::choices::Choices;

/// A row, and a position in it.
type Token = (usize, usize);
/// A position of the batch: its token and that token's document, or `None` for padding.
type Slot = Option<(Token, usize)>;

pub fn check(choices: &mut Choices) {
    let (mut pieces, mut documents) = (Vec::new(), Vec::<Vec<Token>>::new());
    for row in 0..=choices.up_to(3) {
        let (count, has_holes) = (choices.up_to(3), choices.pick(&[false, true]));
        let lengths = choices.many(count, |choices| i64::try_from(choices.up_to(5)).unwrap());
        let positions: Vec<i64> = lengths.iter().flat_map(|&length| 0..length).collect();
        let by_lengths = has_holes || choices.pick(&[false, true]);
        let mask =
            choices.many(positions.len(), |choices| i64::from(!has_holes || choices.up_to(3) < 3));
        let marks = Marks {
            attention: has_holes.then_some(&mask),
            lengths: by_lengths.then_some(&lengths),
            positions: (!by_lengths).then_some(&positions),
        };
        let all: Vec<usize> = (0..positions.len()).collect();
        let parts = all.chunk_by(|_, &next| positions[next] > 0);
        let real = parts.map(|part| part.iter().filter(|&&at| mask[at] != 0).map(|&at| (row, at)));
        let before = documents.len();
        documents.extend(real.map(Vec::from_iter).filter(|tokens| !tokens.is_empty()));
        assert_eq!(split(row, all.len(), marks, &mut pieces), Ok(documents.len() - before));
        documents.resize(documents.len().max(before + 1), Vec::new());
    }
    let cut =
        Cut { limit: choices.pick(&[9, 1, 3]), side: choices.pick(&[Side::Right, Side::Left]) };
    cut.apply(&mut pieces);
    for tokens in &mut documents {
        let excess = tokens.len().saturating_sub(cut.limit);
        tokens.drain(if cut.side == Side::Left {
            0..excess
        } else {
            tokens.len() - excess..tokens.len()
        });
    }

    let sharing = choices.pick(&[Lines::One, Lines::PerDocument, Lines::PerRow, Lines::Filled(15)]);
    let width = Width { padding: Padding::Longest, multiple_of: 1 + choices.up_to(7) };
    let side = choices.pick(&[Side::Right, Side::Left]);
    let placement = Placement::new("ids", pieces, sharing, &width, side).unwrap();
    let slots = slots_of(&placement);
    let expected = documents
        .iter()
        .enumerate()
        .flat_map(|(nth, tokens)| tokens.iter().map(move |&token| (token, nth)));
    assert!(slots.iter().flatten().copied().eq(expected));
    if placement.width() > 0 {
        check_lines(&slots, placement.width(), sharing, side);
        check_boundaries(&slots, &placement, choices);
    }
}

fn slots_of(placement: &Placement) -> Vec<Slot> {
    let mut slots = vec![Some(((77, 77), 77)); placement.dims().iter().product()];
    let Ok(()) = placement.write(&mut slots, 1, None, |_, piece, slots| {
        for (slot, at) in slots.iter_mut().zip(piece.take.clone()) {
            *slot = Some(((piece.row, at), 0));
        }
        Ok::<_, Infallible>(())
    });
    for (nth, document) in placement.documents().enumerate() {
        slots[document.place].iter_mut().for_each(|slot| slot.as_mut().unwrap().1 = nth);
    }
    slots
}

fn check_lines(slots: &[Slot], width: usize, sharing: Lines, side: Side) {
    let mut row_before = None;
    for line in slots.chunks(width) {
        assert!(line.is_sorted_by_key(|slot| slot.is_some() == (side == Side::Left)));
        let tokens: Vec<_> = line.iter().flatten().collect();
        let (Some(((first_row, _), first)), Some(((last_row, _), last))) =
            (tokens.first(), tokens.last())
        else {
            continue;
        };
        assert!(match sharing {
            Lines::One => slots.len() == width,
            Lines::PerDocument => first == last,
            Lines::PerRow => first_row == last_row && row_before != Some(*first_row),
            Lines::Filled(capacity) => tokens.len() <= capacity && row_before != Some(*first_row),
        });
        row_before = Some(*last_row);
    }
}

fn check_boundaries(slots: &[Slot], placement: &Placement, choices: &mut Choices) {
    let (width, boundaries) = (placement.width(), Boundaries::new(placement).unwrap());
    let (first, is_causal) = (choices.pick(&[0, 2, -5, 1 << 40]), choices.pick(&[true, false]));
    let [mut positions, mut labels] = [(); 2].map(|()| vec![77_i64; slots.len()]);
    let [mut numbers, mut segment_ids] = [(); 2].map(|()| vec![77; slots.len()]);
    let mut mask = vec![77_i8; slots.len() * width];
    boundaries.positions(&mut positions, first);
    boundaries.numbers(&mut numbers);
    boundaries.segment_ids(&mut segment_ids);
    boundaries.block_mask(&mut mask, is_causal, -1);
    hide_first_tokens(placement, &mut labels, -1);

    let segment = |at: usize| (at / width, slots[at].map(|(_, document)| document));
    let starts: Vec<_> =
        (0..slots.len()).filter(|&at| at == 0 || segment(at - 1) != segment(at)).collect();
    assert!(boundaries.offsets().eq(starts.iter().copied().chain([slots.len()])));
    for (at, slot) in slots.iter().enumerate() {
        let number = starts.partition_point(|&start| start <= at) - 1;
        assert_eq!(usize::try_from(numbers[at]), Ok(number));
        assert_eq!(usize::try_from(positions[at] - first), Ok(at - starts[number]));
        assert_eq!(labels[at], if slot.is_some() && at == starts[number] { -1 } else { 77 });
        let on_line = starts[..=number]
            .iter()
            .filter(|&&start| start / width == at / width && slots[start].is_some());
        assert_eq!(
            usize::try_from(segment_ids[at]),
            Ok(if slot.is_some() { on_line.count() } else { 0 })
        );
        for (&value, key) in mask[at * width..][..width].iter().zip(at - at % width..) {
            assert_eq!(value == 0, segment(key) == segment(at) && (key <= at || !is_causal));
        }
    }
    // Capped, the padding stays within the documents' positions and still is one sequence.
    boundaries.cap_padding(&mut positions);
    let longest = placement.documents().map(|document| document.place.len()).max().unwrap_or(0);
    assert!(
        positions
            .iter()
            .all(|&position| usize::try_from(position - first).unwrap() < longest.max(2))
    );
    assert!((0..slots.len()).filter(|&at| positions[at] == first).eq(starts));
}
