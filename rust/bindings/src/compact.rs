//! Runs the planner of `compact` on a batch's attention mask.

use fastcollate_core::boundaries::Boundaries;
use fastcollate_core::compact::{self, Options, Plan, Price, Rows, Way};
use fastcollate_core::element::DType;
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::Result;
use crate::output::Output;

const WAYS: [(&str, Way); 3] =
    [("split", Way::Split), ("join", Way::Join), ("prefix", Way::Prefix)];

/// `Request` in `compaction/parts.py`: the fields of `Options`, and whether the model is causal.
type Request = (Vec<String>, [f64; 4], [f64; 4], Option<f64>, bool, Option<usize>, bool);

#[pyclass(frozen, get_all, module = "fastcollate._native")]
pub struct Part {
    sources: Py<PyAny>,
    hidden: Option<Py<PyAny>>,
    offsets: Option<Vec<usize>>,
    context: usize,
}

#[pyclass(frozen, get_all, module = "fastcollate._native")]
pub struct CompactPlan {
    way: &'static str,
    gain: f64,
    parts: Vec<Py<Part>>,
    slots: Py<PyArray1<i64>>,
}

#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn plan_parts(
    attended: PyReadonlyArray2<'_, u8>,
    read: Option<PyReadonlyArray2<'_, u8>>,
    ids: Option<PyReadonlyArray2<'_, i64>>,
    context: Option<PyReadonlyArray2<'_, u8>>,
    request: Request,
) -> Result<Option<CompactPlan>> {
    let read = read.as_ref().map(PyReadonlyArray2::as_slice).transpose()?;
    let Some(mut rows) = Rows::new(attended.as_slice()?, read, attended.shape()[1])? else {
        return Ok(None);
    };
    if let Some(ids) = &ids {
        rows.set_ids(ids.as_slice()?)?;
    }
    if let Some(context) = &context {
        rows.set_context(context.as_slice()?)?;
    }
    let (options, is_causal) = options_of(request)?;
    let Some(plan) = compact::plan(&rows, &options)? else { return Ok(None) };
    let py = attended.py();
    let part = |number| Ok(Py::new(py, part(py, &plan, number, &options, is_causal)?)?);
    Ok(Some(CompactPlan {
        way: WAYS.iter().find(|known| known.1 == plan.way).map_or("", |known| known.0),
        gain: plan.gain,
        parts: (0..plan.parts.len()).map(part).collect::<Result<_>>()?,
        slots: plan.slots.into_pyarray(py).unbind(),
    }))
}

fn options_of(request: Request) -> PyResult<(Options, bool)> {
    let (names, time, memory, least_gain, is_one_part, mask_width, is_causal) = request;
    let way = |name: &String| match WAYS.iter().find(|known| known.0 == name) {
        Some(known) => Ok(known.1),
        None => Err(PyValueError::new_err(format!("unknown way '{name}'"))),
    };
    let ways = names.iter().map(way).collect::<PyResult<_>>()?;
    let [time, memory] =
        [time, memory].map(|[part, token, pair, context]| Price { part, token, pair, context });
    Ok((Options { ways, time, memory, least_gain, is_one_part, mask_width }, is_causal))
}

fn part(
    py: Python<'_>,
    plan: &Plan,
    number: usize,
    options: &Options,
    is_causal: bool,
) -> Result<Part> {
    let [lines, width] = plan.parts[number].dims();
    let mut sources = Output::new("input_ids", DType::I64, &[lines, width])?;
    plan.sources(number, sources.values());
    let (mut hidden, mut offsets) = (None, None);
    if plan.way != Way::Split && options.mask_width.is_some() {
        let mut mask = Output::new("attention_mask", DType::U8, &[lines, width, width])?;
        plan.hidden(number, is_causal, mask.values())?;
        hidden = Some(mask.finish(py)?.unbind());
    } else if plan.way != Way::Split {
        offsets = Some(Boundaries::new(&plan.parts[number])?.offsets().collect());
    }
    let sources = sources.finish(py)?.unbind();
    Ok(Part { sources, hidden, offsets, context: plan.contexts[number] })
}
