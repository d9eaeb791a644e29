//! Plans each column of a batch from its name, its shapes and the options.

use std::sync::Arc;

use fastcollate_core::Error;
use fastcollate_core::columns::{self, IGNORE, Role};
use fastcollate_core::element::{DType, Kind, Scalar};
use fastcollate_core::error::try_collect;
use fastcollate_core::media;
use fastcollate_core::placement::{Lines, Piece, Placement, Side};
use fastcollate_core::treatment::{Expected, Ids, Treatment, first_unaligned, treatment};
use fastcollate_core::typing::{Leaf, Typing};
use fastcollate_core::width::Width;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::arrangement::Arrangement;
use super::job::Job;
use super::options::Labels;
use super::per_document::PerDocument;
use super::placed::Notes;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::output::Dense;

/// A column before it is written.
pub enum Planned<'py> {
    Dense(Dense<'py>),
    Ready(Bound<'py, PyAny>),
}

pub struct Rules<'a, 'py> {
    pub job: &'a Job<'a, 'py>,
    pub arrangement: &'a Arrangement,
    /// How the columns' dtypes are chosen. transformers turns every array into a list if row 0's
    /// ids are an array, and otherwise keeps their dtypes.
    pub typing: Typing,
    is_padded: bool,
    pub notes: Notes,
}

impl<'a, 'py> Rules<'a, 'py> {
    pub fn new(
        job: &'a Job<'a, 'py>,
        arrangement: &'a Arrangement,
        ids: Option<&Cells<'_>>,
    ) -> Self {
        let is_plain = ids.is_some_and(|ids| ids.is_array(0));
        let typing = if is_plain { Typing::Plain } else { Typing::Listed };
        let is_padded = arrangement.placement.short_line().is_some();
        Self { job, arrangement, typing, is_padded, notes: Notes::default() }
    }

    fn joins(&self) -> bool {
        self.job.options.joining.is_some()
    }

    fn with_ids(
        &self,
        cells: Cells<'py>,
        typing: Typing,
        pad: Option<Scalar>,
    ) -> Result<Dense<'py>> {
        Dense::new(
            cells,
            typing,
            self.arrangement.placement.clone(),
            pad.filter(|_| self.is_padded),
        )
    }

    pub fn ids(&self, mut ids: Cells<'py>) -> Result<Dense<'py>> {
        let (options, placement) = (self.job.options, &self.arrangement.placement);
        if !options.has_features && (self.is_padded || self.arrangement.is_cut()) {
            ids.require_flat()?;
        }
        let pad = options.chosen_pad(&ids.name)?.map_or_else(|| options.filler(), Ok)?;
        if let (Some(line), None) = (placement.short_line(), pad) {
            let advice = if self.joins() {
                "pad_token_id is None; set it, for example to tokenizer.eos_token_id"
            } else {
                "there is no pad token; set one, for example tokenizer.pad_token = tokenizer.eos_token"
            };
            let (length, width) = (line.length, placement.width());
            let problem = format!("{length} values need padding to {width}, but {advice}");
            return Err(Error::cell(line.row, &ids.name, problem).into());
        }
        let typing = self.ids_typing(&mut ids);
        self.with_ids(ids, typing, pad)
    }

    /// Chooses the ids' dtype. Bare rows keep a signed dtype under an objective, as in
    /// transformers.
    fn ids_typing(&self, ids: &mut Cells<'py>) -> Typing {
        let Job { task, framework, dtypes, is_bare, .. } = self.job;
        let is_signed = |dtype: DType| dtype.kind() == Kind::Int && !dtype.is_unsigned();
        let keeps = |&leaf: &Leaf| {
            framework.owns(leaf) && matches!(leaf, Leaf::Array(d) | Leaf::Tensor(d) if is_signed(d))
        };
        match (task.has_objective, is_bare) {
            _ if self.joins() && task.widens_ids => Typing::Exactly(dtypes.long),
            (false, _) => self.tokenizer_typing(ids),
            (true, true) if ids.leaves.iter().all(keeps) => Typing::Keep,
            (true, false) if !task.widens_ids => Typing::Exactly(dtypes.int),
            (true, _) => Typing::Exactly(dtypes.long),
        }
    }

    /// The typing of a column that transformers pads itself, by adding a list of integers to it.
    fn tokenizer_typing(&self, cells: &mut Cells<'py>) -> Typing {
        if !self.is_padded {
            return self.typing;
        }
        cells.leaves.push(Leaf::Python(Kind::Int));
        Typing::Plain
    }

    /// How a column is expected to be padded, and with which value: by its name, unless the user's
    /// `pad_values` says otherwise.
    pub fn expectation(&self, cells: &Cells<'py>) -> Result<(Expected, Scalar)> {
        let (options, known) = (self.job.options, columns::find(&cells.name));
        let expected = match known.map(|known| known.role) {
            Some(Role::Tokenizer | Role::LossMask) => Expected::PerToken,
            _ if options.loss_mask.as_ref() == Some(&cells.name) => Expected::PerToken,
            Some(Role::Labels) if cells.kind() != Kind::Int => Expected::Unknown,
            Some(Role::PerToken | Role::Labels) => Expected::PerTokenIfAligned,
            Some(Role::Decoder | Role::Positions) => Expected::Padded,
            Some(Role::Lengths) | None => Expected::Unknown,
        };
        let usual = match known {
            Some(known) => options.pad(known.pad)?.unwrap_or(Scalar::Int(0)),
            None if cells.kind() == Kind::Int && columns::are_labels(&cells.name) => {
                self.job.task.label_pad
            }
            None => Scalar::Int(0),
        };
        Ok(match options.chosen_pad(&cells.name)? {
            None => (expected, usual),
            Some(None) => (Expected::NeverPadded, usual),
            Some(Some(pad)) if expected == Expected::PerToken => (expected, pad),
            Some(Some(pad)) => (Expected::Padded, pad),
        })
    }

    /// Plans any column but the ids and the labels.
    pub fn column(&mut self, cells: Cells<'py>) -> Result<Planned<'py>> {
        let (expected, pad) = self.expectation(&cells)?;
        self.column_as(cells, expected, pad)
    }

    pub fn column_as(
        &mut self,
        mut cells: Cells<'py>,
        expected: Expected,
        pad: Scalar,
    ) -> Result<Planned<'py>> {
        let (arrangement, role) = (self.arrangement, columns::role(&cells.name));
        let tokens = &arrangement.tokens;
        let is_known = expected == Expected::PerToken
            || role == Some(Role::PerToken)
            || role == Some(Role::Labels) && cells.kind() == Kind::Int;
        if self.job.framework == Framework::Torch
            && self.typing == Typing::Listed
            && !tokens.is_aligned(&cells)
        {
            cells.squeeze_tensors()?;
        }
        tokens.squeeze_batch_axis(&mut cells, is_known)?;
        let is_aligned = tokens.is_aligned(&cells) && role != Some(Role::Positions);
        if expected == Expected::Padded && !is_aligned && cells.is_ragged() {
            cells.squeeze(|row, shape| tokens.is_wrapped[row] && shape.depth() > 1)?;
        }
        if role == Some(Role::PerToken) && expected == Expected::PerTokenIfAligned {
            self.refuse_other_width(&cells)?;
        }
        if !is_aligned && expected != Expected::PerToken {
            let keeps_empty = !self.joins() || role == Some(Role::Positions);
            if let Some(documents) = PerDocument::of(arrangement, keeps_empty)? {
                let has_items = arrangement.has_packs && documents.has_an_item_for_each(&cells);
                let write = |cells| {
                    self.not_per_token(cells, expected, pad)?.finish(self.job.py(), self.job.dtypes)
                };
                return documents.numbers(&cells, has_items, write).map(Planned::Ready);
            }
        }

        let found = treatment(&cells.name, expected, &cells.shapes, &tokens.ids(), || {
            self.advice(&cells.name)
        })?;
        Ok(Planned::Dense(match found {
            Treatment::PadWithIds if role == Some(Role::Tokenizer) => {
                let typing = self.tokenizer_typing(&mut cells);
                self.with_ids(cells, typing, Some(pad))?
            }
            Treatment::PadWithIds if is_known && self.is_padded => {
                self.with_ids(cells, Typing::Plain, Some(pad))?
            }
            // Packs are often all full, so one length is no sign that a column is not per token.
            Treatment::Ambiguous if arrangement.is_as_given => self.cut_but_not_padded(cells)?,
            Treatment::PadWithIds | Treatment::Ambiguous => {
                if expected == Expected::Unknown && self.is_padded && may_lack_ignore(&cells) {
                    self.notes.padded_with_zero.push(cells.name.clone());
                }
                self.with_ids(cells, self.typing, Some(pad))?
            }
            Treatment::PadSeparately => {
                separately(cells, self.typing, &Width::LONGEST, self.job.options.side, pad)?
            }
            Treatment::Stack => Dense::stacked(cells, self.typing, "")?,
        }))
    }

    /// Refuses a per-token column that has neither the ids' lengths nor the batch's width.
    ///
    /// A column that is not as long as the ids can only be stacked, which is right if it has the
    /// batch's width already, as positions of shape (3, width) do.
    fn refuse_other_width(&self, cells: &Cells<'py>) -> Result<()> {
        let Arrangement { tokens, placement, counts, .. } = self.arrangement;
        let has_tokens = tokens.ids().name.is_some() && !self.job.options.has_features;
        // If documents were rearranged into new lines, no column can have come with their width.
        let width = if counts.is_some() { usize::MAX } else { placement.width() };
        match first_unaligned(&cells.shapes, &tokens.lengths) {
            Some(row) if has_tokens && lacks_width(cells, width) => {
                let or = format!(", or {}", self.advice(&cells.name));
                Err(tokens.length_error(cells, row, &or).into())
            }
            _ => Ok(()),
        }
    }

    fn not_per_token(
        &self,
        cells: Cells<'py>,
        expected: Expected,
        pad: Scalar,
    ) -> Result<Dense<'py>> {
        let no_ids = Ids { name: None, lengths: &[usize::MAX] };
        match treatment(&cells.name, expected, &cells.shapes, &no_ids, || self.advice(&cells.name))?
        {
            Treatment::PadSeparately => {
                separately(cells, self.typing, &Width::LONGEST, self.job.options.side, pad)
            }
            _ => Dense::stacked(cells, self.typing, ""),
        }
    }

    /// What to do about a column that is ragged, and not as long as the ids.
    fn advice(&self, name: &str) -> String {
        let value = if columns::are_labels(name) { IGNORE } else { 0 };
        let prefix = &self.job.options.prefix;
        let pad = format!("pass pad_values={{'{prefix}{name}': {value}}} to pad it on its own");
        match columns::role(name) {
            Some(Role::Lengths) => format!(
                "these rows are packs, whose documents this collator would not keep apart. Use \
                 DataCollatorWithFlattening, or a collator with layout=fastcollate.Packed(). If \
                 you build their mask yourself, {pad}"
            ),
            _ if media::NAMES.contains(&name) => format!(
                "use DataCollatorForVisionLanguage, or name it in concatenate=['{name}', ...]"
            ),
            _ if self.job.task.labels == Labels::Flattened => {
                "give it a value for each token, or take it out of keep_columns".into()
            }
            _ => pad,
        }
    }

    /// Notes a column that may or may not be per token, if that makes a difference to it.
    pub fn note_ambiguous(&mut self, name: &str) {
        if self.is_padded || self.arrangement.is_cut() {
            self.notes.ambiguous.push(name.into());
        }
    }

    fn cut_but_not_padded(&mut self, cells: Cells<'py>) -> Result<Dense<'py>> {
        self.note_ambiguous(&cells.name);
        let pieces = self.arrangement.placement.pieces().iter();
        let pieces = try_collect(pieces.map(|piece| Piece::new(piece.row, piece.take.clone())))?;
        let placement =
            Placement::new(&cells.name, pieces, Lines::PerRow, &Width::LONGEST, Side::Right)?;
        Dense::new(cells, self.typing, Arc::new(placement), None)
    }

    /// Strings and other objects stay in a list, which has an item for each row or document.
    pub fn objects(&self, cells: Bound<'py, PyList>) -> Result<Planned<'py>> {
        let list = match PerDocument::of(self.arrangement, !self.joins())? {
            Some(mut documents) => {
                if self.job.task.labels == Labels::Flattened {
                    documents.once_for_each_row();
                }
                documents.objects(&cells)?
            }
            None => cells,
        };
        Ok(Planned::Ready(list.into_any()))
    }
}

/// Whether a column is sequences with no axis of this `width`.
pub fn lacks_width(cells: &Cells<'_>, width: usize) -> bool {
    cells.shapes.iter().any(|shape| shape.depth() > 0 && shape.dims().all(|dim| dim != width))
}

/// Whether a column may hold classes, though its name does not get it padded as labels are.
fn may_lack_ignore(cells: &Cells<'_>) -> bool {
    let name = &cells.name;
    cells.kind() == Kind::Int && columns::may_be_labels(name) && !columns::are_labels(name)
}

/// Pads a column by itself, independently of the ids.
pub fn separately<'py>(
    cells: Cells<'py>,
    typing: Typing,
    width: &Width,
    side: Side,
    pad: Scalar,
) -> Result<Dense<'py>> {
    let placement = Placement::padded(&cells.name, cells.lengths(), width, side)?;
    Dense::new(cells, typing, Arc::new(placement), Some(pad))
}
