//! The batches of trl's preference training: every chosen answer, then every rejected one.
//! KTO's have one answer for each row.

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
use super::options::{Task, Truncation};
use super::placed::Placed;
use super::prepadded::Written;
use super::token_lengths::{optional, sequences};
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::copy::{Fault, Leniency};
use crate::input::table::{Column, Naming, Table};
use crate::input::value::scalar;
use crate::output::{Dense, Output};
use fastcollate_core::documents::Cut;

/// Each line is one document of two pieces: a row's prompt, which may be empty, and one answer.
struct Pairs<'py> {
    prompts: Option<Cells<'py>>,
    answers: Vec<Cells<'py>>,
}

fn is_answer(piece: usize) -> bool {
    piece % 2 == 1
}

impl<'py> Pairs<'py> {
    fn read(table: &Table<'py>, has_prompts: bool, answers: &[&str]) -> Result<Self> {
        let read = |name: &str| sequences(table, name).map(|(cells, _)| cells);
        let prompts = has_prompts.then(|| read("prompt_ids")).transpose()?;
        Ok(Self { prompts, answers: answers.iter().copied().map(read).collect::<Result<_>>()? })
    }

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

/// The pad id, the multiple to round the width up to, and the truncation.
type Padded<'a, 'py> = (Option<&'a Bound<'py, PyAny>>, usize, Option<Truncation>);

/// Collates chosen and rejected answers: DPO's batch with prompts, and a reward model's without.
#[pyfunction]
pub fn place_pairs<'py>(
    rows: &Bound<'py, PyAny>,
    framework: Framework,
    pad_id: Option<&Bound<'py, PyAny>>,
    multiple_of: usize,
    has_prompts: bool,
    cut: Option<Truncation>,
) -> Result<Placed> {
    let table = Table::read(rows, Naming { fields: None, bare: None })?;
    let mut placed = Placed::new(PyDict::new(rows.py()).unbind());
    let pairs = Pairs::read(&table, has_prompts, &["chosen_ids", "rejected_ids"])?;
    add_lines(rows.py(), &pairs, "", (pad_id, multiple_of, cut), framework, &mut placed)?;
    let scores: &[_] = if has_prompts {
        &[("ref_chosen_logps", Typing::Keep), ("ref_rejected_logps", Typing::Keep)]
    } else {
        &[("margin", Typing::Exactly(DType::F32))]
    };
    add_scores(&table, scores, framework, placed.columns.bind(rows.py()))?;
    Ok(placed)
}

/// Collates KTO's batch. Its `KL_` columns have each prompt with another row's answer.
#[pyfunction]
pub fn place_unpaired<'py>(
    rows: &Bound<'py, PyAny>,
    framework: Framework,
    pad_id: Option<&Bound<'py, PyAny>>,
    multiple_of: usize,
    cut: Option<Truncation>,
) -> Result<Placed> {
    let table = Table::read(rows, Naming { fields: None, bare: None })?;
    let mut placed = Placed::new(PyDict::new(rows.py()).unbind());
    for (prefix, answer) in [("", "completion_ids"), ("KL_", "KL_completion_ids")] {
        if prefix.is_empty() || table.get(answer).is_some_and(|column| !column.is_blank()) {
            let pairs = Pairs::read(&table, true, &[answer])?;
            add_lines(
                rows.py(),
                &pairs,
                prefix,
                (pad_id, multiple_of, cut),
                framework,
                &mut placed,
            )?;
        }
    }
    if table.get("label").is_none_or(Column::is_blank) {
        let problem = "missing; give each row True if its answer is desirable, and else False";
        return Err(Error::cell(0, "label", problem).into());
    }
    let scores = ["ref_logps", "ref_KL_logps", "label"].map(|name| (name, Typing::Keep));
    add_scores(&table, &scores, framework, placed.columns.bind(rows.py()))?;
    Ok(placed)
}

/// Adds the ids and their masks, under names that begin with `prefix`.
fn add_lines<'py>(
    py: Python<'py>,
    pairs: &Pairs<'py>,
    prefix: &str,
    (pad_id, multiple_of, cut): Padded<'_, 'py>,
    framework: Framework,
    placed: &mut Placed,
) -> Result<()> {
    let (rows, lines) = (pairs.rows(), pairs.rows() * pairs.answers.len());
    let mut pieces = try_vec(2 * lines)?;
    pieces.extend((0..2 * lines).map(|nth| Piece {
        continues: is_answer(nth),
        ..Piece::new(nth / 2 % rows, 0..pairs.length(nth))
    }));
    if let Some(cut) = cut.map(Cut::from) {
        cut.apply(&mut pieces);
        let is_lost =
            |line: usize| pieces[2 * line + 1].take.is_empty() && pairs.length(2 * line + 1) > 0;
        let has_lost = |&row: &usize| (row..lines).step_by(rows).any(is_lost);
        placed.notes.unlabelled_rows +=
            (0..rows).filter(has_lost).count() * usize::from(prefix.is_empty());
    }
    let width = Width { padding: Padding::Longest, multiple_of };
    let placement = Placement::new(IDS, pieces, Lines::PerDocument, &width, Side::Right)?;
    if placement.width() == 0 {
        return Err(Error::column(&pairs.answers[0].name, "every row of the batch is empty").into());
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
    columns.set_item(format!("{prefix}{IDS}"), ids.finish(py)?)?;
    let add_mask = |name, covers_prompt: bool| {
        let mut mask = output(name)?;
        with_element!(dtypes.long, T => paint::<T>(mask.values(), &placement, |nth| covers_prompt || is_answer(nth)));
        Result::Ok(columns.set_item(format!("{prefix}{name}"), mask.finish(py)?)?)
    };
    add_mask(ATTENTION, true)?;
    if pairs.prompts.is_some() {
        add_mask("completion_mask", false)?;
    }
    Ok(())
}

fn add_scores<'py>(
    table: &Table<'py>,
    scores: &[(&str, Typing)],
    framework: Framework,
    columns: &Bound<'py, PyDict>,
) -> Result<()> {
    for &(name, typing) in scores {
        if let Some(mut cells) = optional(table, name)? {
            cells.squeeze_tensors()?;
            let dense = Dense::stacked(cells, typing, "give each row one number")?;
            columns.set_item(name, dense.finish(columns.py(), framework.dtypes())?)?;
        }
    }
    Ok(())
}
