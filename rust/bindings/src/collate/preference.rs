//! The batches of trl's preference training: every chosen answer, then every rejected one.

use fastcollate_core::columns::{ATTENTION, IDS};
use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::error::try_vec;
use fastcollate_core::placement::{Lines, Piece, Placement, Side};
use fastcollate_core::typing::Typing;
use fastcollate_core::width::{Padding, Width};
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::attention::paint;
use super::options::{self, Task};
use super::own_padding::Written;
use super::placed::Placed;
use super::tokens::{optional, sequences};
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::copy::{Fault, Leniency};
use crate::input::table::{Naming, Table};
use crate::input::value::scalar;
use crate::output::{Dense, Output};

/// A line is one document of two pieces: a row's prompt, which may be empty, and one of its answers.
struct Pairs<'py> {
    prompts: Option<Cells<'py>>,
    answers: [Cells<'py>; 2],
}

fn is_answer(piece: usize) -> bool {
    piece % 2 == 1
}

impl<'py> Pairs<'py> {
    fn rows(&self) -> usize {
        self.answers[0].shapes.len()
    }

    /// The column that a piece comes from.
    fn source(&self, piece: usize) -> Option<&Cells<'py>> {
        if is_answer(piece) {
            Some(&self.answers[piece / 2 / self.rows()])
        } else {
            self.prompts.as_ref()
        }
    }

    fn length(&self, piece: usize) -> usize {
        self.source(piece).map_or(0, |cells| cells.shapes[piece / 2 % self.rows()].length())
    }

    fn write<T: Element>(&self, out: &mut [T], placement: &Placement, pad: Scalar) -> Result<()> {
        let misfit = || Error::Batch(format!("pad_token_id {pad} does not fit {}", T::DTYPE));
        let leniency = Leniency { coerces: true, none: None };
        placement.write(out, 1, T::from_scalar(pad).ok_or_else(misfit)?, |nth, piece, slots| {
            let Some(cells) = self.source(nth) else { return Ok(()) };
            cells.copy(piece.row, piece.take.clone(), slots, leniency).map_err(|fault| {
                let fault = match fault {
                    Fault::Misfit(value) => {
                        Fault::bad(format!("{value} is not a whole number that fits {}", T::DTYPE))
                    }
                    other => other,
                };
                fault.at(piece.row, &cells.name)
            })
        })
    }
}

/// With prompts the batch is DPO's, and without them a reward model's.
///
/// `cut` is the length to truncate to, and whether from the left.
#[pyfunction]
pub fn place_pairs<'py>(
    rows: &Bound<'py, PyAny>,
    framework: Framework,
    pad_id: Option<&Bound<'py, PyAny>>,
    multiple_of: usize,
    has_prompts: bool,
    cut: Option<(usize, bool)>,
) -> Result<Placed> {
    let py = rows.py();
    let table = Table::read(rows, Naming { fields: None, bare: None })?;
    let read = |name| sequences(&table, name).map(|(cells, _)| cells);
    let prompts = has_prompts.then(|| read("prompt_ids")).transpose()?;
    let pairs = Pairs { prompts, answers: [read("chosen_ids")?, read("rejected_ids")?] };
    let mut pieces = try_vec(4 * table.rows)?;
    pieces.extend((0..4 * table.rows).map(|nth| Piece {
        continues: is_answer(nth),
        ..Piece::new(nth / 2 % table.rows, 0..pairs.length(nth))
    }));
    let mut placed = Placed::new(PyDict::new(py).unbind());
    if let Some(cut) = options::cut(cut) {
        cut.apply(&mut pieces);
        let is_lost =
            |line: usize| pieces[2 * line + 1].take.is_empty() && pairs.length(2 * line + 1) > 0;
        placed.notes.unlabelled_rows =
            (0..table.rows).filter(|&row| is_lost(row) || is_lost(table.rows + row)).count();
    }
    let width = Width { padding: Padding::Longest, multiple_of };
    let placement = Placement::new(IDS, pieces, Lines::PerDocument, &width, Side::Right)?;
    if placement.width() == 0 {
        return Err(Error::column("chosen_ids", "every row of the batch is empty").into());
    }
    let pad = match (placement.short_line(), pad_id) {
        (None, _) => Scalar::Int(0),
        (Some(_), Some(id)) => scalar("pad_token_id", id)?,
        (Some(line), None) => {
            let problem = format!(
                "a line of {} values needs padding to {}, but pad_token_id is None; \
                 set it, for example to tokenizer.eos_token_id",
                line.length,
                placement.width()
            );
            return Err(Error::Row { row: line.row, problem }.into());
        }
    };

    let (dtypes, columns) = (framework.dtypes(), placed.columns.bind(py));
    let output = |name| Output::new(name, dtypes.long, &placement.dims());
    let mut ids = output(IDS)?;
    with_element!(dtypes.long, T => pairs.write::<T>(ids.values(), &placement, pad))?;
    let written = Written { placement: &placement, ids: Some(&ids), attention: None, labels: None };
    written.inspect(pad_id.and_then(|id| id.extract().ok()), &Task::ANY, &mut placed.notes);
    columns.set_item(intern!(py, IDS), ids.finish(py)?)?;
    let add_mask = |name, covers_prompt: bool| {
        let mut mask = output(name)?;
        with_element!(dtypes.long, T => paint::<T>(mask.values(), &placement, |nth| covers_prompt || is_answer(nth)));
        Result::Ok(columns.set_item(name, mask.finish(py)?)?)
    };
    add_mask(ATTENTION, true)?;
    let scores: &[_] = if has_prompts {
        add_mask("completion_mask", false)?;
        &[("ref_chosen_logps", Typing::Keep), ("ref_rejected_logps", Typing::Keep)]
    } else {
        &[("margin", Typing::Exactly(DType::F32))]
    };
    for &(name, typing) in scores {
        if let Some(mut cells) = optional(&table, name)? {
            cells.squeeze_tensors()?;
            let dense = Dense::stacked(cells, typing, "give each row one number")?;
            columns.set_item(name, dense.finish(py, dtypes)?)?;
        }
    }
    Ok(placed)
}
