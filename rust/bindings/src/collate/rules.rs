//! Plans each column of a padded batch from its name, its shapes and the options.

use std::rc::Rc;

use fastcollate_core::Error;
use fastcollate_core::element::{DType, Kind, Scalar};
use fastcollate_core::error::{try_collect, try_vec};
use fastcollate_core::layout::{Piece, Role, Side, Treatment, treatment, truncate};
use fastcollate_core::typing::{Dtypes, Leaf, Typing};
use fastcollate_core::width::{Padding, Width};
use pyo3::prelude::*;

use super::options::{Layout, Task};
use super::tokens::Tokens;
use crate::error::Result;
use crate::input::cells::Cells;
use crate::input::value::scalar;
use crate::output::{Dense, Segment};

pub const ATTENTION: &str = "attention_mask";

/// Where the ids of each row go. Every per-token column follows.
pub struct Frame<'a, 'py> {
    layout: &'a Layout<'py>,
    pub tokens: Tokens,
    pub width: usize,
    pub pieces: Vec<Piece>,
    segments: Rc<Vec<Segment>>,
    pub is_padded: bool,
    /// transformers turns every array into a list if row 0's ids are one, and else keeps dtypes.
    pub typing: Typing,
}

pub fn is_label(name: &str) -> bool {
    matches!(name, "labels" | "label" | "label_ids")
}

impl<'a, 'py> Frame<'a, 'py> {
    /// `attention` is the rows' mask, if they have one with a value for each token.
    pub fn new(
        layout: &'a Layout<'py>,
        ids: &Cells<'py>,
        tokens: Tokens,
        attention: Option<&Cells<'py>>,
    ) -> Result<Self> {
        let mut takes = try_vec(tokens.lengths.len())?;
        let mut scratch = Vec::new();
        for (row, &length) in tokens.lengths.iter().enumerate() {
            takes.push(match (layout.cut.filter(|&(limit, _)| length > limit), attention) {
                (None, _) => 0..length,
                (Some((limit, side)), None) => truncate(length, &(0..length), limit, side),
                (Some((limit, side)), Some(mask)) => {
                    truncate(length, &mask.real_extent(row, &mut scratch)?.0, limit, side)
                }
            });
        }
        let width = layout.width.of(&tokens.name, takes.iter().map(ExactSizeIterator::len))?;
        let is_padded = takes.iter().any(|take| take.len() < width);
        if is_padded || takes.iter().zip(&tokens.lengths).any(|(take, &all)| take.len() < all) {
            ids.require_flat()?;
        }
        let pieces =
            try_collect(takes.into_iter().map(|take| Piece::new(take, width, layout.side)))?;
        let segments = Segment::of_pieces(pieces.iter().cloned(), width)?;
        let typing = if ids.is_array(0) { Typing::Plain } else { Typing::Listed };
        Ok(Self { layout, tokens, width, pieces, segments, is_padded, typing })
    }

    /// The user's pad value for a column: `Some(None)` for "never pad".
    #[allow(clippy::option_option)]
    fn chosen_pad(&self, name: &str) -> Result<Option<Option<Scalar>>> {
        let Some(values) = &self.layout.pad_values else { return Ok(None) };
        let value = match values.get_item(name)? {
            // Some collators rename their labels, and users name the column that they get.
            None if is_label(name) => values.get_item("labels")?,
            value => value,
        };
        let read = |value: Bound<'_, PyAny>| {
            (!value.is_none()).then(|| scalar(&format!("pad_values['{name}']"), &value)).transpose()
        };
        value.map(read).transpose()
    }

    fn along(&self, cells: Cells<'py>, typing: Typing, pad: Option<Scalar>) -> Result<Dense<'py>> {
        let outer = [self.pieces.len(), self.width];
        Dense::new(cells, typing, self.segments.clone(), &outer, pad.filter(|_| self.is_padded))
    }

    pub fn plan_ids(&self, mut ids: Cells<'py>, typing: Option<Typing>) -> Result<Dense<'py>> {
        let pad = match self.chosen_pad(&ids.name)? {
            Some(chosen) => chosen,
            None if self.layout.pad_id.is_none() => None,
            None => Some(scalar("pad_token_id", &self.layout.pad_id)?),
        };
        let short = self.pieces.iter().position(|piece| piece.take.len() < self.width);
        if let (Some(row), None) = (short, pad) {
            let problem = format!(
                "{} values need padding to {}, but there is no pad token; \
                 set one, for example tokenizer.pad_token = tokenizer.eos_token",
                self.pieces[row].take.len(),
                self.width
            );
            return Err(Error::cell(row, &ids.name, problem).into());
        }
        let typing = typing.unwrap_or_else(|| self.standard_typing(&mut ids));
        self.along(ids, typing, pad)
    }

    /// The typing of a column that transformers pads itself, by adding a list of integers to it.
    fn standard_typing(&self, cells: &mut Cells<'py>) -> Typing {
        if !self.is_padded {
            return self.typing;
        }
        cells.leaves.push(Leaf::Python(Kind::Int));
        Typing::Plain
    }

    /// Plans any column but the ids and a task's own labels. Also says if it may be misaligned.
    pub fn plan(
        &self,
        mut cells: Cells<'py>,
        attention: Option<&Cells<'py>>,
    ) -> Result<(Dense<'py>, bool)> {
        let name = cells.name.clone();
        let is_standard = matches!(&*name, ATTENTION | "token_type_ids" | "special_tokens_mask");
        let (known, usual_pad) = match &*name {
            "token_type_ids" => {
                (Role::Mask, scalar("pad_token_type_id", &self.layout.pad_type_id)?)
            }
            "special_tokens_mask" => (Role::Mask, Scalar::Int(1)),
            ATTENTION | "completion_mask" | "assistant_masks" => (Role::Mask, Scalar::Int(0)),
            name if self.layout.loss_mask.as_deref() == Some(name) => (Role::Mask, Scalar::Int(0)),
            "word_ids" => (Role::Known, Scalar::Int(-1)),
            "position_ids" | "offset_mapping" => (Role::Known, Scalar::Int(0)),
            name if is_label(name) && cells.kind() == Kind::Int => (Role::Known, Scalar::Int(-100)),
            name if is_label(name) => (Role::Unknown, Scalar::Int(-100)),
            _ => (Role::Unknown, Scalar::Int(0)),
        };
        let (role, pad) = match self.chosen_pad(&name)? {
            None => (known, usual_pad),
            Some(None) => (Role::Fixed, usual_pad),
            Some(Some(pad)) => (if known == Role::Mask { known } else { Role::Named }, pad),
        };
        self.tokens.unwrap(&mut cells, known != Role::Unknown)?;
        if matches!(role, Role::Known | Role::Named)
            && is_label(&name)
            && !self.tokens.aligns(&cells)
            && cells.is_ragged()
        {
            match self.tokens.labelled(&cells, attention)? {
                Ok(parts) => return Ok((self.in_parts(cells, Typing::Plain, &parts, pad)?, false)),
                Err(row) if role == Role::Known => {
                    return Err(self.unaligned_labels(&cells, row).into());
                }
                Err(_) => {}
            }
        }
        if role == Role::Named && cells.is_ragged() && !self.tokens.aligns(&cells) {
            cells.squeeze(|row, shape| self.tokens.is_wrapped[row] && shape.depth() > 1)?;
        }
        let ids = (self.tokens.name.as_str(), self.tokens.lengths.as_slice());
        let found = treatment(&name, role, &cells.shapes, ids)?;
        let dense = match found {
            Treatment::Along if is_standard => {
                let typing = self.standard_typing(&mut cells);
                self.along(cells, typing, Some(pad))?
            }
            Treatment::Along if known != Role::Unknown && self.is_padded => {
                self.along(cells, Typing::Plain, Some(pad))?
            }
            Treatment::Along => self.along(cells, self.typing, Some(pad))?,
            Treatment::Alone => {
                alone(cells, self.typing, &Width::LONGEST, self.layout.side, None, pad)?
            }
            // It is cut with the ids, but not padded with them.
            Treatment::Ambiguous => {
                let width = self.pieces[0].take.len();
                let cut = self.pieces.iter().map(|piece| Piece { at: 0, take: piece.take.clone() });
                let outer = [self.pieces.len(), width];
                Dense::new(cells, self.typing, Segment::of_pieces(cut, width)?, &outer, None)?
            }
            Treatment::Stacked => Dense::stacked(cells, self.typing, "")?,
        };
        Ok((dense, found == Treatment::Ambiguous && self.is_padded))
    }

    fn unaligned_labels(&self, labels: &Cells<'py>, row: usize) -> Error {
        let (found, length, ids) =
            (labels.shapes[row], self.tokens.lengths[row], &self.tokens.name);
        let problem = format!(
            "{found} for {length} {ids}; align them, or use DataCollatorForSeq2Seq, \
             or pass pad_values={{'{}': -100}} to pad them on their own",
            labels.name
        );
        Error::cell(row, &labels.name, problem)
    }

    fn in_parts(
        &self,
        cells: Cells<'py>,
        typing: Typing,
        parts: &[std::ops::Range<usize>],
        pad: Scalar,
    ) -> Result<Dense<'py>> {
        let pieces = self.pieces.iter().zip(parts).map(|(piece, part)| piece.for_part(part));
        let outer = [self.pieces.len(), self.width];
        Dense::new(cells, typing, Segment::of_pieces(pieces, self.width)?, &outer, Some(pad))
    }

    /// Plans the labels of a task that says what they are.
    pub fn plan_labels(
        &self,
        mut labels: Cells<'py>,
        attention: Option<&Cells<'py>>,
        task: Task,
        pad: Scalar,
    ) -> Result<Dense<'py>> {
        let Some(pad) = self.chosen_pad(&labels.name)?.unwrap_or(Some(pad)) else {
            return Dense::stacked(labels, Typing::Classes, "pad_values says never to pad it");
        };
        if matches!(task, Task::Sequences | Task::Decoding) {
            labels.squeeze(|_, shape| shape.depth() == 2)?;
            let side = if task == Task::Decoding { Side::Right } else { self.layout.side };
            // A decoder-only model's labels must stay beside their tokens, at any width.
            if task == Task::Decoding || !self.follows_ids(&labels) {
                return alone(
                    labels,
                    Typing::Classes,
                    &self.label_width(),
                    side,
                    self.layout.cut,
                    pad,
                );
            }
        }
        self.tokens.unwrap(&mut labels, true)?;
        match self.tokens.labelled(&labels, attention)? {
            Ok(parts) => self.in_parts(labels, Typing::Classes, &parts, pad),
            Err(row) => Err(self.tokens.unaligned(&labels, row).into()),
        }
    }

    fn follows_ids(&self, labels: &Cells<'py>) -> bool {
        let could_shift = self.layout.side == Side::Left || self.layout.cut.is_some();
        could_shift && self.tokens.aligns(labels)
    }

    /// transformers pads labels to `max_length` only if the user gave it, not the tokenizer.
    fn label_width(&self) -> Width {
        let Width { padding, multiple_of } = self.layout.width.clone();
        let padding = if self.layout.is_model_width { Padding::Longest } else { padding };
        Width { padding, multiple_of }
    }
}

/// Pads a column to a width of its own.
pub fn alone<'py>(
    cells: Cells<'py>,
    typing: Typing,
    width: &Width,
    side: Side,
    cut: Option<(usize, Side)>,
    pad: Scalar,
) -> Result<Dense<'py>> {
    let takes = cells.lengths().map(|length| match cut {
        Some((limit, side)) if length > limit => truncate(length, &(0..length), limit, side),
        _ => 0..length,
    });
    let width = width.of(&cells.name, takes.clone().map(|take| take.len()))?;
    let segments = Segment::of_pieces(takes.map(|take| Piece::new(take, width, side)), width)?;
    let outer = [cells.shapes.len(), width];
    Dense::new(cells, typing, segments, &outer, Some(pad))
}

/// The typing of ids that an objective will read. Bare rows keep a signed dtype, as in transformers.
pub fn objective_typing(
    ids: &Cells<'_>,
    is_bare: bool,
    owns: impl Fn(Leaf) -> bool,
    dtypes: Dtypes,
) -> Typing {
    let is_signed = |dtype: DType| dtype.kind() == Kind::Int && !dtype.is_unsigned();
    let keeps = |&leaf: &Leaf| {
        owns(leaf) && matches!(leaf, Leaf::Array(dtype) | Leaf::Tensor(dtype) if is_signed(dtype))
    };
    match is_bare {
        true if ids.leaves.iter().all(keeps) => Typing::Keep,
        true => Typing::Exactly(dtypes.long),
        false => Typing::Exactly(dtypes.int),
    }
}
