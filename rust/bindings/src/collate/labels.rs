//! Plans the labels, and the columns that follow them.

use std::sync::Arc;

use fastcollate_core::Error;
use fastcollate_core::columns::untrained_value;
use fastcollate_core::element::{Element, Kind, Scalar};
use fastcollate_core::error::try_vec;
use fastcollate_core::placement::{Lines, Piece, Placement};
use fastcollate_core::treatment::{Expected, first_unaligned};
use fastcollate_core::typing::Typing;
use fastcollate_core::width::Width;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::options::Labels;
use super::per_document::PerDocument;
use super::rules::{Planned, Rules, lacks_width, separately};
use crate::error::Result;
use crate::input::cells::Cells;
use crate::output::Dense;

/// The rows' ids and attention mask, where they have them.
#[derive(Clone, Copy)]
pub struct Inputs<'a, 'py> {
    pub ids: Option<&'a Cells<'py>>,
    pub attention: Option<&'a Cells<'py>>,
}

impl<'py> Rules<'_, 'py> {
    /// Plans the labels of a task that says what kind they are.
    pub fn labels(
        &mut self,
        mut labels: Cells<'py>,
        inputs: Inputs<'_, 'py>,
    ) -> Result<Planned<'py>> {
        let (options, task, tokens) = (self.job.options, self.job.task, &self.arrangement.tokens);
        if task.labels == Labels::Compared {
            // These labels are only compared with the ids, so an empty list can stand for labels of
            // any other length.
            tokens.squeeze_batch_axis(&mut labels, true)?;
            if !tokens.is_aligned(&labels) {
                return Ok(Planned::Ready(PyList::empty(self.job.py()).into_any()));
            }
        }
        let Some(pad) = options.chosen_pad(&labels.name)?.unwrap_or(Some(task.label_pad)) else {
            let advice = "pad_values says never to pad it";
            return Dense::stacked(labels, Typing::Classes, advice).map(Planned::Dense);
        };
        if task.labels == Labels::Flattened
            && let Some(classes) = self.classes(&labels)?
        {
            return Ok(Planned::Ready(classes));
        }
        let is_sequence = matches!(task.labels, Labels::Sequence | Labels::Decoded);
        if is_sequence || task.labels == Labels::Flattened {
            labels.squeeze(|_, shape| shape.depth() == 2)?;
        }
        if is_sequence && !self.follow_ids(&labels, inputs.ids, pad)? {
            let placement = self.place_sequences(&labels, pad)?;
            return Dense::new(labels, Typing::Classes, placement, Some(pad)).map(Planned::Dense);
        }

        tokens.squeeze_batch_axis(&mut labels, true)?;
        let are_ids = options.joining.is_some() && task.labels != Labels::PerToken;
        if are_ids {
            labels.require_flat()?;
        }
        let or = if is_sequence && task.only.is_none() {
            ", or pad the rows: only a decoder-only model's can be packed"
        } else {
            ""
        };
        let placement = self.arrangement.for_labels(&labels, inputs.attention)?;
        let placement = placement.map_err(|row| tokens.length_error(&labels, row, or))?;
        let typing = if are_ids { Typing::Exactly(self.job.dtypes.long) } else { Typing::Classes };
        Dense::new(labels, typing, placement, Some(pad)).map(Planned::Dense)
    }

    /// Plans labels of no declared kind, by what their shapes and values suggest.
    pub fn any_labels(
        &mut self,
        mut labels: Cells<'py>,
        inputs: Inputs<'_, 'py>,
    ) -> Result<Planned<'py>> {
        let (options, tokens) = (self.job.options, &self.arrangement.tokens);
        let (expected, pad) = self.expectation(&labels)?;
        let are_integers = labels.kind() == Kind::Int;
        tokens.squeeze_batch_axis(&mut labels, are_integers)?;
        let is_guessed = expected == Expected::PerTokenIfAligned;
        match (tokens.is_aligned(&labels), labels.is_ragged()) {
            (true, true) => self.notes.has_token_labels = is_guessed && !options.has_token_labels,
            // Multi-hot labels, in rows that happen to have as many tokens as there are classes.
            (true, false) if is_guessed && !options.has_token_labels && are_flags(&labels) => {
                self.note_ambiguous(&labels.name);
                return Dense::stacked(labels, self.typing, "").map(Planned::Dense);
            }
            (false, true) if is_guessed || expected == Expected::Padded => {
                match self.arrangement.for_labels(&labels, inputs.attention)? {
                    Ok(places) => {
                        return Dense::new(labels, Typing::Plain, places, Some(pad))
                            .map(Planned::Dense);
                    }
                    Err(row) if is_guessed && tokens.ids().name.is_some() => {
                        let or = format!(
                            ", or use DataCollatorForSeq2Seq, or pass pad_values={{'{}{}': -100}} \
                             to pad them on their own",
                            options.prefix, labels.name
                        );
                        return Err(tokens.length_error(&labels, row, &or).into());
                    }
                    Err(_) => {}
                }
            }
            _ => {}
        }
        self.column_as(labels, expected, pad)
    }

    /// Writes labels that are a class for each row or, after packing, for each document. Returns
    /// `None` for other labels.
    fn classes(&self, labels: &Cells<'py>) -> Result<Option<Bound<'py, PyAny>>> {
        let arrangement = self.arrangement;
        let are_single = labels.shapes.iter().all(|shape| shape.depth() == 0);
        // If every document is one token, the labels may as well be the tokens'.
        let may_be_packs = arrangement.may_be_packs || arrangement.has_packs;
        let may_be_listed = may_be_packs && !arrangement.tokens.is_aligned(labels);
        if !are_single && !may_be_listed {
            return Ok(None);
        }
        let Some(mut documents) = PerDocument::of(arrangement, false)? else { return Ok(None) };
        if are_single {
            documents.once_for_each_row();
        } else if !documents.has_an_item_for_each(labels)
            || labels.require_flat().is_err()
            || arrangement.placement.documents().all(|document| document.place.len() <= 1)
        {
            return Ok(None);
        }
        let write = |cells| {
            Dense::stacked(cells, Typing::Targets, "")?.finish(self.job.py(), self.job.dtypes)
        };
        documents.numbers(labels, !are_single, write).map(Some)
    }

    /// Whether a sequence of labels is a decoder-only model's, and must stay beside its tokens.
    fn follow_ids(
        &self,
        labels: &Cells<'py>,
        ids: Option<&Cells<'py>>,
        pad: Scalar,
    ) -> Result<bool> {
        let options = self.job.options;
        if options.joining.is_some() {
            return Ok(true);
        }
        if self.job.task.labels == Labels::Decoded || !self.arrangement.tokens.is_aligned(labels) {
            return Ok(false);
        }
        let Some(ids) = ids.filter(|_| options.unpadding.is_some()) else {
            return Ok(options.could_shift_labels());
        };
        // An encoder's inputs and a decoder's labels are often padded to one length. Labels that
        // are the ids, or the next ids, are told from those by their values.
        let (mut for_ids, mut for_labels, ignore) = (Vec::new(), Vec::new(), i64::from_scalar(pad));
        for row in 0..labels.shapes.len() {
            let (ids, labels) =
                (ids.integers(row, &mut for_ids)?, labels.integers(row, &mut for_labels)?);
            let are_copies = |shift: usize| {
                labels
                    .iter()
                    .zip(ids.iter().skip(shift))
                    .all(|(label, id)| label == id || Some(*label) == ignore)
            };
            if !are_copies(0) && !are_copies(1) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn place_sequences(&self, labels: &Cells<'py>, pad: Scalar) -> Result<Arc<Placement>> {
        let options = self.job.options;
        let (mut pieces, mut scratch) = (try_vec(labels.shapes.len())?, Vec::new());
        for (row, length) in labels.lengths().enumerate() {
            let mut take = 0..length;
            if options.unpadding.is_some() {
                let (labels, ignore) = (labels.integers(row, &mut scratch)?, i64::from_scalar(pad));
                take.end -= labels.iter().rev().take_while(|&&label| Some(label) == ignore).count();
                take = options
                    .removed_token()
                    .map_or(take.clone(), |token| token.tokens(&labels[take]));
            }
            pieces.push(Piece::new(row, take));
        }
        if let Some(cut) = options.cut {
            cut.apply(&mut pieces);
        }
        let (width, side) = options.for_sequences(self.job.task.labels);
        Ok(Arc::new(Placement::new(&labels.name, pieces, Lines::PerRow, &width, side)?))
    }

    /// Plans a decoder's inputs, mask or positions, which have a value for each of the `labels`.
    pub fn decoder_column(
        &mut self,
        mut cells: Cells<'py>,
        labels: Option<&Dense<'py>>,
    ) -> Result<Planned<'py>> {
        let (expected, pad) = self.expectation(&cells)?;
        if expected == Expected::NeverPadded || self.arrangement.counts.is_some() {
            return self.column_as(cells, expected, pad);
        }
        cells
            .squeeze(|row, shape| shape.depth() == 2 && self.arrangement.tokens.is_wrapped[row])?;
        let labels =
            labels.filter(|labels| labels.cells.shapes.iter().all(|shape| shape.depth() > 0));
        let lengths: Vec<_> = labels.iter().flat_map(|labels| labels.cells.lengths()).collect();
        // A column of one shape is stacked, unless it is then narrower or wider than a decoder's
        // labels. Inputs that are about to be made anew from the labels don't matter.
        let must_align = match (labels, self.job.task.labels) {
            _ if cells.is_ragged() => true,
            (Some(_), Labels::Decoded) if cells.name == "decoder_input_ids" => false,
            (Some(labels), Labels::Sequence | Labels::Decoded) => {
                lacks_width(&cells, labels.placement.width())
            }
            _ => false,
        };
        Ok(Planned::Dense(match (labels, first_unaligned(&cells.shapes, &lengths)) {
            (Some(labels), None) => {
                Dense::new(cells, self.typing, labels.placement.clone(), Some(pad))?
            }
            (Some(_), Some(row))
                if must_align && self.job.options.chosen_pad(&cells.name)?.is_none() =>
            {
                let problem =
                    format!("{} for {} labels; align them", cells.shapes[row], lengths[row]);
                return Err(Error::cell(row, &cells.name, problem).into());
            }
            _ if !cells.is_ragged() => Dense::stacked(cells, self.typing, "")?,
            _ => {
                let (width, side) = self.job.options.for_sequences(Labels::Decoded);
                let width = if labels.is_some() { Width::LONGEST } else { width };
                separately(cells, self.typing, &width, side, pad)?
            }
        }))
    }

    /// Counts the rows in which truncation left nothing to learn, going by labels or a loss mask.
    pub fn count_unlabelled(&mut self, column: &Dense<'py>) -> Result<()> {
        let Dense { cells, placement, .. } = column;
        let untrained = if cells.name == self.job.labels {
            i64::from_scalar(self.job.task.label_pad)
        } else {
            untrained_value(&cells.name)
        };
        if untrained.is_none()
            || cells.kind() == Kind::Float
            || cells.shapes.iter().any(|shape| shape.depth() != 1)
        {
            return Ok(());
        }
        // Count the rows that had something to learn, and keep none of it.
        let (mut scratch, mut rest, mut count) = (Vec::new(), placement.pieces(), 0);
        for (row, length) in cells.lengths().enumerate() {
            let pieces;
            (pieces, rest) = rest.split_at(rest.partition_point(|piece| piece.row <= row));
            if pieces.iter().map(|piece| piece.take.len()).sum::<usize>() < length {
                let values = cells.integers(row, &mut scratch)?;
                let trains = |values: &[i64]| values.iter().any(|&value| Some(value) != untrained);
                count += usize::from(
                    !pieces.iter().any(|piece| trains(&values[piece.take.clone()]))
                        && trains(values),
                );
            }
        }
        self.notes.unlabelled_rows = self.notes.unlabelled_rows.max(count);
        Ok(())
    }
}

/// Whether every value is 0 or 1. An unreadable value is reported later, when it is written.
fn are_flags(labels: &Cells<'_>) -> bool {
    let mut scratch = Vec::new();
    (0..labels.shapes.len()).all(|row| {
        labels.integers(row, &mut scratch).is_ok_and(|row| row.iter().all(|&value| value & !1 == 0))
    })
}
