//! Objectives: the certain ones against their definitions, the random ones against their promises.

use std::ops::Range;
use std::sync::Arc;

use fastcollate_core::mask::causal::{labels_by_id, labels_by_position};
use fastcollate_core::mask::infilling::{Infilling, Order, row_with_endless_middle};
use fastcollate_core::mask::markers::{Marker, Spelling};
use fastcollate_core::mask::masked_lm::{Corruption, Selection, mask};
use fastcollate_core::mask::permutation::Permutation;
use fastcollate_core::mask::replies::Replies;
use fastcollate_core::mask::spans::{Counts, Noise, SpanCorruption};
use fastcollate_core::mask::words::{WordBreaks, Words};
use fastcollate_core::mask::{Documents, Draws, Vocabulary};
use fastcollate_core::placement::{Lines, Piece, Placement, Side};
use fastcollate_core::rng::Chance;
use fastcollate_core::width::{Padding, Width};

use crate::choices::Choices;

const IGNORE: i64 = -100;
/// What the outputs hold before a kernel runs. No result has it, so a skipped element shows.
const STALE: i64 = 77;
const MASK: i64 = 99;
const EOS: i64 = 0;
const VOCABULARY: Vocabulary = Vocabulary {
    flags: &[Vocabulary::SPECIAL, 0, Vocabulary::CONTINUES, Vocabulary::ENDS_WORD, 0, 6],
    ordinary: &[4],
};
const CHANCES: [f64; 5] = [0.15, 1.0, 0.0, 0.5, 1e-300];

/// Each row is one document, padded on a line of its own or joined with others.
struct Batch {
    placement: Placement,
    attention: Option<Vec<i64>>,
    ids: Vec<i64>,
    draws: Draws,
}

pub fn check(choices: &mut Choices) {
    let objective =
        choices.pick(&[causal, masking, masking, spans, permutation, replies, infilling]);
    let (rows, longest) = (choices.up_to(3), choices.up_to(140));
    let lengths = choices.many(rows, |choices| longest - choices.up_to(longest) * choices.up_to(1));
    let pieces = lengths.iter().enumerate().map(|(row, &n)| Piece::new(row, 0..n)).collect();
    let sharing =
        choices.pick(&[Lines::PerDocument, Lines::PerRow, Lines::One, Lines::Filled(longest)]);
    let width = Width { padding: Padding::Longest, multiple_of: 1 + choices.up_to(3) };
    let side = choices.pick(&[Side::Right, Side::Left]);
    let placement = Placement::new("ids", pieces, sharing, &width, side).unwrap();
    let positions = placement.dims().iter().product();
    let (holes, kinds) = (choices.pick(&[0, 2, 200]), 1 + choices.up_to(9));
    let attention = (holes > 0)
        .then(|| choices.many(positions, |choices| i64::from(choices.up_to(holes) < holes)));
    let known = &[1, 2, 3, EOS, 5, 6, -1, i64::MAX, i64::MIN, 1002][..kinds];
    let ids = choices.many(positions, |choices| choices.pick(known));
    let draws =
        Draws { key: [choices.up_to(255) as u64, 0], batch: choices.pick(&[None, Some(3)]) };
    objective(&Batch { placement, attention, ids, draws }, choices);
}

impl Batch {
    fn documents(&self) -> Documents<'_, i64> {
        Documents::new(&self.placement, self.attention.as_deref()).unwrap()
    }

    fn rows(&self) -> Range<usize> {
        0..self.placement.pieces().len()
    }

    fn place(&self, row: usize) -> Range<usize> {
        self.placement.pieces()[row].place()
    }

    fn row_at(&self, at: usize) -> Option<usize> {
        self.rows().find(|&row| self.place(row).contains(&at))
    }

    fn is_real(&self, at: usize) -> bool {
        self.row_at(at).is_some() && self.attention.as_ref().is_none_or(|mask| mask[at] != 0)
    }

    fn is_ordinary(&self, at: usize) -> bool {
        self.is_real(at) && self.ids[at] > EOS
    }

    /// From a row's first real position to its last.
    fn tokens(&self, row: usize) -> Range<usize> {
        let real: Vec<_> = self.place(row).filter(|&at| self.is_real(at)).collect();
        real.first().map_or(0..0, |&first| first..real[real.len() - 1] + 1)
    }

    fn stale(&self) -> Vec<i64> {
        vec![STALE; self.ids.len()]
    }

    fn labels_where(&self, keeps: impl Fn(usize) -> bool) -> Vec<i64> {
        (0..self.ids.len()).map(|at| if keeps(at) { self.ids[at] } else { IGNORE }).collect()
    }
}

fn causal(batch: &Batch, choices: &mut Choices) {
    let (pad, mut labels) = (choices.pick(&[EOS, 1, i64::MIN]), batch.stale());
    let row_with_hidden_label = labels_by_id(&batch.documents(), &batch.ids, pad, &mut labels);
    assert_eq!(labels, batch.labels_where(|at| batch.row_at(at).is_some() && batch.ids[at] != pad));
    let lost = (0..labels.len()).find(|&at| batch.is_real(at) && batch.ids[at] == pad);
    assert_eq!(row_with_hidden_label, lost.and_then(|at| batch.row_at(at)));
    labels.fill(STALE);
    labels_by_position(&batch.documents(), &batch.ids, &mut labels);
    assert_eq!(labels, batch.labels_where(|at| batch.is_real(at)));
}

fn masking(batch: &Batch, choices: &mut Choices) {
    let (size, given) = (batch.ids.len(), &batch.ids);
    let [chance, masked, random] = [(); 3].map(|()| choices.pick(&CHANCES));
    let (at_least, is_budget) = (choices.pick(&[0, 0, 3, usize::MAX]), choices.up_to(2) == 2);
    let (style, has_special) = (choices.up_to(3), choices.pick(&[false, true]));
    let marks = choices.many(2 * size, |choices| choices.pick(&[0, 0, 0, 1, -1]));
    let (word_ids, special) = marks.split_at(size);
    let joined = choices.many(2 * batch.rows().len(), |choices| choices.pick(&[-1, 1, 2, 7]));
    let styles = [
        WordBreaks::Tokens,
        WordBreaks::Markers,
        WordBreaks::WordIds(word_ids),
        WordBreaks::Offsets(&marks),
    ];
    let (documents, breaks) = (&batch.documents(), styles[style]);
    let words = Words {
        documents,
        vocabulary: VOCABULARY,
        special: has_special.then_some(special),
        breaks,
    };
    let selection = if is_budget {
        Selection::Budget { share: chance, joined: &joined }
    } else {
        Selection::Independent(Chance::new(chance))
    };
    let corruption = Corruption {
        mask_id: MASK,
        masked: Chance::new(masked),
        random_if_unmasked: Chance::new(random),
    };
    let (mut ids, mut labels) = (given.clone(), batch.stale());
    mask(&words, (selection, at_least), corruption, batch.draws, &mut ids, &mut labels).unwrap();

    let is_ordinary = |at: usize| {
        batch.is_ordinary(at)
            && (!has_special || special[at] == 0)
            && (style != 2 || word_ids[at] >= 0)
    };
    let continues = |at: usize| match breaks {
        WordBreaks::Tokens => false,
        WordBreaks::Markers => [2, 5].contains(&given[at]) && ![3, 5].contains(&given[at - 1]),
        WordBreaks::WordIds(_) => word_ids[at] == word_ids[at - 1],
        WordBreaks::Offsets(_) => marks[2 * at] == marks[2 * at - 1],
    };
    let is_target = |at: usize| labels[at] != IGNORE;
    assert_eq!(labels, batch.labels_where(|at| is_target(at) && is_ordinary(at)));
    for at in 0..size {
        let allowed = match ids[at] {
            MASK => is_target(at) && masked > 0.0,
            4 => is_target(at) && masked < 1.0 && random > 0.0,
            id => id == given[at] && !(is_target(at) && masked.max(random) >= 1.0),
        };
        assert!(allowed, "position {at}: {} became {}", given[at], ids[at]);
        if at > 0
            && batch.row_at(at - 1) == batch.row_at(at)
            && is_ordinary(at - 1)
            && is_ordinary(at)
            && continues(at)
        {
            assert_eq!(is_target(at - 1), is_target(at), "a word was split at {at}");
        }
    }
    for row in batch.rows() {
        let targets = batch.place(row).filter(|&at| is_target(at)).count();
        let ordinary = batch.place(row).filter(|&at| is_ordinary(at)).count();
        assert!(targets >= at_least.min(ordinary));
        if is_budget && at_least == 0 {
            let share = chance * f64::from(u32::try_from(batch.tokens(row).len()).unwrap());
            assert!(f64::from(u32::try_from(targets).unwrap()) <= share.round_ties_even().max(1.0));
        } else if !is_budget && chance >= 1.0 {
            assert_eq!(targets, ordinary);
        } else if !is_budget && chance <= 0.0 && at_least == 0 {
            assert_eq!(targets, 0);
        }
    }
}

/// Putting each dropped span back in place of its sentinel gives the row.
fn spans(batch: &Batch, choices: &mut Choices) {
    let sentinels: Vec<i64> = (1000..choices.pick(&[1100, 1100, 1003])).collect();
    let noise = Noise {
        density: choices.pick(&CHANCES),
        mean_span: choices.pick(&[3.0, 1.0, 20.0, 1e300]),
    };
    let (eos, appends_eos) = (choices.pick(&[Some(EOS), None]), choices.pick(&[false, true]));
    let corruption = SpanCorruption { noise, sentinels: &sentinels, eos, appends_eos };
    let has_hole = batch.rows().flat_map(|row| batch.tokens(row)).any(|at| !batch.is_real(at));
    let Ok(plan) = corruption.plan(&batch.documents(), &batch.ids) else {
        return assert!(has_hole || batch.ids.contains(&1002) || sentinels.len() == 3);
    };
    assert!(!has_hole);
    let places = [Counts::input_length, Counts::label_length].map(|length| {
        Placement::padded("ids", plan.iter().copied().map(length), &Width::LONGEST, Side::Left)
            .unwrap()
    });
    let [mut ids, mut labels] = [0, 1].map(|nth| vec![STALE; places[nth].dims().iter().product()]);
    let (inputs, targets) = ((&places[0], &mut ids[..]), (&places[1], &mut labels[..]));
    corruption
        .apply((&batch.documents(), &batch.ids), &plan, batch.draws, inputs, targets)
        .unwrap();

    for row in batch.rows() {
        let mut given = batch.ids[batch.tokens(row)].to_vec();
        if appends_eos && given.last().is_some_and(|&last| last != EOS) {
            given.extend(eos);
        }
        let input = &ids[places[0].pieces()[row].place()];
        let mut target = &labels[places[1].pieces()[row].place()];
        if eos.is_some() && given.last() == Some(&EOS) {
            target = target.strip_suffix(&[EOS]).unwrap();
        }
        let is_sentinel = |id: &i64| sentinels.contains(id) && !given.contains(id);
        let mut dropped = target.chunk_by(|_, id| !is_sentinel(id)).zip(&sentinels);
        let mut restored = Vec::new();
        for id in input {
            if is_sentinel(id) {
                let (span, next) = dropped.next().unwrap();
                assert!(span.len() > 1 && span[0] == *id && id == next);
                restored.extend_from_slice(&span[1..]);
            } else {
                restored.push(*id);
            }
        }
        assert_eq!((&restored, dropped.next()), (&given, None));
    }
}

/// Moving the middle back, and taking out the added tokens, gives the document.
fn infilling(batch: &Batch, choices: &mut Choices) {
    const ADDED: [i64; 4] = [2000, 2001, 2002, 2003];
    let (terminators, stops, header) = (&[EOS, 3], &[EOS], 5);
    let infilling = Infilling {
        rate: Chance::new(choices.pick(&CHANCES)),
        suffix_first_rate: Chance::new(choices.pick(&CHANCES)),
        sentinels: [ADDED[0], ADDED[1], ADDED[2]],
        bos: choices.pick(&[None, Some(1), Some(EOS)]),
        terminators,
        stops,
        end: choices.pick(&[None, Some(ADDED[3])]),
        has_files: choices.pick(&[false, true]),
        headers: &[header],
    };
    let plan = infilling.plan(&batch.documents(), &batch.ids, batch.draws).unwrap();
    let lengths = plan.iter().map(Order::length);
    let places = Placement::padded("ids", lengths, &Width::LONGEST, Side::Left).unwrap();
    let mut ids = vec![STALE; places.dims().iter().product()];
    infilling.apply(&batch.ids, &plan, &places, MASK, &mut ids);
    assert!(!ids.contains(&STALE));

    let mut endless = None;
    for row in batch.rows() {
        let (given, made) = (&batch.ids[batch.tokens(row)], &ids[places.pieces()[row].place()]);
        let find = |token: i64| made.iter().position(|&id| id == token);
        let [Some(prefix), Some(suffix), Some(middle), end] = ADDED.map(find) else {
            assert_eq!(made, given);
            continue;
        };
        let is_terminator = |id: &i64| terminators.contains(id);
        let rest = &made[middle + 1..];
        let length = if infilling.has_files {
            rest.iter().position(|id| is_terminator(id) || *id == ADDED[3]).unwrap_or(rest.len())
        } else {
            // Terminators inside the text may end up at the middle's end, so count those that stay.
            let kept = given.iter().rev().take_while(|id| is_terminator(id)).count();
            rest.len() - kept - usize::from(end.is_some())
        };
        let text = [&made[prefix + 1..suffix], &rest[..length], &made[suffix + 1..middle]].concat();
        let after = &rest[length + usize::from(end.is_some())..];
        assert_eq!([&made[..prefix], &text, after].concat(), given);
        assert!(!is_terminator(&text[0]) && !is_terminator(&text[text.len() - 1]));
        assert!(!infilling.has_files || text[0] != header && !text.iter().any(is_terminator));
        let is_stopped = after.first().is_some_and(|id| stops.contains(id));
        assert_eq!(end.is_some(), !is_stopped && infilling.end.is_some());
        endless = endless.or((!is_stopped && end.is_none()).then_some(row));
    }
    assert_eq!(row_with_endless_middle(&plan, false), endless);
}

fn permutation(batch: &Batch, choices: &mut Choices) {
    let [lines, width] = batch.placement.dims();
    if width % 2 == 1 || width > 80 || lines != batch.rows().len() {
        return;
    }
    let probability = choices.pick(&[0.17, 1.0, 0.6, 1e-300]);
    let max_span = choices.pick(&[5, 1, 1 << 31]);
    let documents = &batch.documents();
    let words =
        Words { documents, vocabulary: VOCABULARY, special: None, breaks: WordBreaks::Tokens };
    let (mut ids, mut labels) = (batch.ids.clone(), batch.stale());
    let mut hidden = vec![0.5_f32; ids.len() * width];
    Permutation { mask_id: MASK, probability, max_span }
        .apply(&words, batch.draws, &mut ids, &mut labels, &mut hidden)
        .unwrap();
    let is_target = |at: usize| ids[at] == MASK;
    assert_eq!(labels, batch.labels_where(is_target));
    assert!(hidden.iter().all(|value| [0.0, 1.0].contains(value)));
    let hides = |i: usize, j: usize| hidden[i * width + j % width] > 0.5;
    for (i, &id) in ids.iter().enumerate() {
        assert!(if is_target(i) { batch.is_ordinary(i) } else { id == batch.ids[i] });
        assert!(probability < 1.0 || is_target(i) == batch.is_ordinary(i));
        for j in i - i % width..i - i % width + width {
            if !is_target(j) {
                assert!(!hides(i, j));
            } else if is_target(i) && i != j {
                assert_ne!(hides(i, j), hides(j, i), "of two targets, one comes first");
            } else if batch.is_ordinary(i) {
                assert!(hides(i, j));
            }
        }
    }
}

fn replies(batch: &Batch, choices: &mut Choices) {
    // With a marker of one token, a reply is whatever was last opened by the response's.
    let (response, instructions) =
        (&Marker::Ids(vec![2]), &[&Marker::Ids(vec![3]), &Marker::Ids(vec![5])]);
    let (documents, mut labels) = (batch.documents(), batch.stale());
    let replies = Replies { response, instructions, eos: Some(EOS), ignore: IGNORE };
    let unmarked = replies.label(&documents, &batch.ids, &mut labels).unwrap();
    let mut in_reply = vec![false; labels.len()];
    for row in batch.rows() {
        let mut opener = 3;
        for (at, id) in batch.tokens(row).map(|at| (at, batch.ids[at])) {
            opener = if [2, 3, 5].contains(&id) { id } else { opener };
            in_reply[at] = opener == 2 && id != 2 && batch.is_real(at);
        }
    }
    assert_eq!(labels, batch.labels_where(|at| in_reply[at]));
    assert!(
        batch
            .rows()
            .filter(|&row| !batch.ids[batch.tokens(row)].contains(&2))
            .eq(unmarked.iter().map(|(row, _)| *row))
    );

    // A marker of text is found exactly in the rows whose spelling holds it.
    let text = |choices: &mut Choices, least: usize| {
        let length = least + choices.up_to(3);
        choices.many(length, |choices| choices.pick(b"ab "))
    };
    let (pieces, wanted) = (choices.many(6, |choices| text(choices, 0)), text(choices, 1));
    let mut spelling = Spelling::default();
    for piece in &pieces {
        spelling.push(piece);
    }
    let spelling = Arc::new(spelling);
    let response = &Marker::text(spelling.clone(), &wanted).unwrap();
    let other = Marker::text(spelling, &text(choices, 1)).unwrap();
    let instructions = &[&other][..choices.up_to(1)];
    labels.fill(STALE);
    let unmarked = Replies { response, instructions, ..replies }
        .label(&documents, &batch.ids, &mut labels)
        .unwrap();
    assert_eq!(labels, batch.labels_where(|at| labels[at] != IGNORE && batch.is_real(at)));
    let spell = |&id: &i64| {
        usize::try_from(id).ok().and_then(|id| pieces.get(id)).map_or(&b"?"[..], Vec::as_slice)
    };
    let lacks_marker = |&row: &usize| {
        let text: Vec<u8> = batch.ids[batch.tokens(row)].iter().flat_map(spell).copied().collect();
        !text.windows(wanted.len()).any(|window| window == wanted)
    };
    assert!(batch.rows().filter(lacks_marker).eq(unmarked.iter().map(|(row, _)| *row)));
}
