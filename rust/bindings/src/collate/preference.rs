//! The batches of trl's preference training: every chosen answer, then every rejected one.

use std::ops::Range;

use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::error::try_vec;
use fastcollate_core::layout::{Side, truncate};
use fastcollate_core::simd::fill;
use fastcollate_core::typing::Typing;
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::documents::{optional, sequences};
use super::joined::{fit, round_up};
use super::options::side;
use super::rules::ATTENTION;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::copy::{Fault, Leniency};
use crate::input::table::{Naming, Table};
use crate::input::value::scalar;
use crate::output::{Dense, Output};

/// One line of the batch: what is kept of a row's prompt, and of one of its answers.
struct Line<'a, 'py> {
    row: usize,
    prompt: Range<usize>,
    answers: &'a Cells<'py>,
    answer: Range<usize>,
}

impl<'a, 'py> Line<'a, 'py> {
    fn new(row: usize, prompt: usize, answers: &'a Cells<'py>, cut: Option<(usize, Side)>) -> Self {
        let length = prompt + answers.shapes[row].length();
        let Range { start, end } = match cut {
            Some((limit, side)) if length > limit => truncate(length, &(0..length), limit, side),
            _ => 0..length,
        };
        let answer = start.saturating_sub(prompt)..end.saturating_sub(prompt);
        Self { row, prompt: start.min(prompt)..end.min(prompt), answers, answer }
    }

    fn len(&self) -> usize {
        self.prompt.len() + self.answer.len()
    }
}

/// With prompts the batch is DPO's, and without them a reward model's.
///
/// `cut` is the length to truncate to, and whether from the left.
#[pyfunction]
pub fn pad_pairs<'py>(
    rows: &Bound<'py, PyAny>,
    framework: Framework,
    pad_id: Option<&Bound<'py, PyAny>>,
    multiple_of: usize,
    has_prompts: bool,
    cut: Option<(usize, bool)>,
) -> Result<Bound<'py, PyDict>> {
    let py = rows.py();
    let table = Table::read(rows, Naming { fields: None, bare: None })?;
    let read = |name| sequences(&table, name).map(|(cells, _)| cells);
    let prompts = has_prompts.then(|| read("prompt_ids")).transpose()?;
    let halves = [read("chosen_ids")?, read("rejected_ids")?];
    let cut = cut.map(|(limit, is_left)| (limit, side(is_left)));
    let mut lines = try_vec(2 * table.rows)?;
    for answers in &halves {
        let prompt = |row: usize| prompts.as_ref().map_or(0, |cells| cells.shapes[row].length());
        lines.extend((0..table.rows).map(|row| Line::new(row, prompt(row), answers, cut)));
    }
    let width = round_up(lines.iter().map(Line::len), multiple_of);
    if width == 0 {
        return Err(Error::column("chosen_ids", "every row of the batch is empty").into());
    }
    let pad = pad_value(&lines, width, pad_id)?;

    let dtypes = framework.dtypes();
    let columns = PyDict::new(py);
    let output = |name| Output::new(name, dtypes.long, &[lines.len(), width]);
    let mut ids = output("input_ids")?;
    with_element!(dtypes.long, T => write_ids::<T>(ids.values(), &lines, prompts.as_ref(), pad))?;
    columns.set_item(intern!(py, "input_ids"), ids.finish(py)?)?;
    let add_mask = |name, covers_prompt| {
        let mut mask = output(name)?;
        with_element!(dtypes.long, T => write_mask::<T>(mask.values(), &lines, covers_prompt))?;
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
    Ok(columns)
}

fn pad_value(
    lines: &[Line<'_, '_>],
    width: usize,
    id: Option<&Bound<'_, PyAny>>,
) -> Result<Scalar> {
    match (lines.iter().find(|line| line.len() < width), id) {
        (None, _) => Ok(Scalar::Int(0)),
        (Some(_), Some(id)) => scalar("pad_token_id", id),
        (Some(line), None) => {
            let problem = format!(
                "{} values need padding to {width}, but pad_token_id is None; \
                 set it, for example to tokenizer.eos_token_id",
                line.len()
            );
            Err(Error::cell(line.row, &line.answers.name, problem).into())
        }
    }
}

fn write_ids<T: Element>(
    out: &mut [T],
    lines: &[Line<'_, '_>],
    prompts: Option<&Cells<'_>>,
    pad: Scalar,
) -> Result<()> {
    let pad = fit("pad_token_id", pad)?;
    for (out, line) in out.chunks_exact_mut(out.len() / lines.len()).zip(lines) {
        let (prompt, rest) = out.split_at_mut(line.prompt.len());
        let (answer, padding) = rest.split_at_mut(line.answer.len());
        if let Some(prompts) = prompts {
            copy(prompts, line.row, line.prompt.clone(), prompt)?;
        }
        copy(line.answers, line.row, line.answer.clone(), answer)?;
        fill(padding, pad);
    }
    Ok(())
}

fn copy<T: Element>(
    cells: &Cells<'_>,
    row: usize,
    take: Range<usize>,
    out: &mut [T],
) -> Result<()> {
    cells.copy(row, take, out, Leniency { coerces: true, none: None }).map_err(|fault| {
        let fault = match fault {
            Fault::Misfit(value) => {
                Fault::bad(format!("{value} is not a whole number that fits {}", T::DTYPE))
            }
            other => other,
        };
        fault.at(row, &cells.name)
    })
}

fn write_mask<T: Element>(
    out: &mut [T],
    lines: &[Line<'_, '_>],
    covers_prompt: bool,
) -> Result<()> {
    let one = fit(ATTENTION, Scalar::Int(1))?;
    for (out, line) in out.chunks_exact_mut(out.len() / lines.len()).zip(lines) {
        let start = if covers_prompt { 0 } else { line.prompt.len() };
        fill(&mut out[..start], T::zeroed());
        fill(&mut out[start..line.len()], one);
        fill(&mut out[line.len()..], T::zeroed());
    }
    Ok(())
}
