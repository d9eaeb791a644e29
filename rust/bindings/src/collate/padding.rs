//! Pads every column of a batch.

use fastcollate_core::element::{Element, Scalar};
use fastcollate_core::error::try_collect;
use fastcollate_core::layout::Piece;
use fastcollate_core::simd::fill;
use fastcollate_core::typing::{Dtypes, Typing};
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};

use super::options::{Layout, Task};
use super::rules::{ATTENTION, Frame, objective_typing};
use super::tokens::Tokens;
use super::usual;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Content, Table};
use crate::input::value::scalar;
use crate::output::{Dense, Output};

/// A padded batch, with what an objective needs to know of it.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct Padded {
    /// NumPy arrays, and lists for the columns that are not numbers.
    #[pyo3(get)]
    pub columns: Py<PyDict>,
    /// Each row's start and end. `None` if the batch was padded elsewhere.
    pub extents: Option<Vec<[usize; 2]>>,
    #[pyo3(get)]
    pub is_bare: bool,
    #[pyo3(get)]
    pub has_padding: bool,
    /// Whether the rows came with an attention mask.
    #[pyo3(get)]
    pub has_own_mask: bool,
    /// Columns whose cells differed in shape. It may leave out those that a tokenizer makes.
    #[pyo3(get)]
    pub ragged: Vec<String>,
    /// Columns that were as long as the ids, and were stacked while the ids were padded.
    #[pyo3(get)]
    pub ambiguous: Vec<String>,
}

#[pymethods]
impl Padded {
    #[new]
    pub fn new(columns: Py<PyDict>) -> Self {
        let (ragged, ambiguous) = (Vec::new(), Vec::new());
        Self {
            columns,
            extents: None,
            is_bare: false,
            has_padding: false,
            has_own_mask: false,
            ragged,
            ambiguous,
        }
    }

    /// The same rows in the same places, with other columns.
    pub fn with_columns(&self, columns: Py<PyDict>) -> Result<Self> {
        let (ragged, ambiguous) = (self.ragged.clone(), self.ambiguous.clone());
        let extents = self.extents.as_ref().map(|all| try_collect(all.iter().copied()));
        Ok(Self { columns, extents: extents.transpose()?, ragged, ambiguous, ..*self })
    }
}

/// A column before it is written.
pub enum Planned<'py> {
    Dense(Dense<'py>),
    Ready(Bound<'py, PyAny>),
}

/// A column after its cells' shapes were read.
pub struct Entry<'py> {
    pub key: Bound<'py, PyAny>,
    /// `None` keeps the column's place for what Python puts there.
    pub content: Option<Content<'py>>,
}

/// One call's settings.
pub struct Job<'a, 'py> {
    pub layout: &'a Layout<'py>,
    pub framework: Framework,
    pub dtypes: Dtypes,
    pub task: Task,
    /// The name of the labels that the task is about, and their pad value.
    pub labels: (&'a str, Scalar),
    pub is_bare: bool,
    /// How many of the rows being padded make one row of the batch, for multiple choice.
    pub group: Option<usize>,
}

#[pyfunction]
#[pyo3(signature = (rows, layout, framework, task, label_pad=None, is_long=false))]
pub fn pad_columns<'py>(
    rows: &Bound<'py, PyAny>,
    layout: Layout<'py>,
    framework: Framework,
    task: Task,
    label_pad: Option<&Bound<'py, PyAny>>,
    is_long: bool,
) -> Result<Padded> {
    let table = Table::read(rows, layout.naming())?;
    let mut dtypes = framework.dtypes();
    if task.has_objective()
        && (!is_long || dtypes.int == dtypes.long)
        && let Some(padded) = usual::for_objective(&table, &layout, task, dtypes.int)?
    {
        return Ok(padded);
    }
    let main = table.require(layout.main.to_str()?)?;
    let labels =
        if !task.has_objective() && table.get("label").is_some() { "label" } else { "labels" };
    let mut entries = Vec::with_capacity(table.columns.len());
    let mut main_entry = 0;
    for (at, column) in table.columns.iter().enumerate() {
        let content = match (task, column.name.as_str()) {
            _ if at == main => {
                main_entry = entries.len();
                Some(Content::Numbers(column.numbers()?))
            }
            (Task::IdsOnly, name) if !matches!(name, ATTENTION | "chinese_ref") => continue,
            (Task::Relabelling, "labels") => None,
            (Task::Any, _) => Some(column.content()?),
            (_, name) if name == labels && column.is_blank() => None,
            (Task::Objective, _) => Some(column.content()?),
            (_, name) if name == labels => Some(Content::Numbers(column.numbers()?)),
            _ => Some(column.content()?),
        };
        entries.push(Entry { key: column.key.clone(), content });
    }
    // transformers 4.57 gives TensorFlow int64 in every column of a tagged batch.
    if task == Task::Tagging && table.get(labels).is_some() {
        dtypes.int = dtypes.long;
    }
    let label_pad =
        label_pad.map_or(Ok(Scalar::Int(-100)), |pad| scalar("label_pad_token_id", pad))?;
    let (labels, is_bare) = ((labels, label_pad), table.is_bare);
    let job = Job { layout: &layout, framework, dtypes, task, labels, is_bare, group: None };
    job.run(entries, main_entry, is_long)
}

fn take_numbers<'py>(
    entry: &mut Entry<'py>,
    wanted: impl Fn(&Cells<'py>) -> bool,
) -> Option<Cells<'py>> {
    match entry.content.take_if(|content| matches!(content, Content::Numbers(c) if wanted(c))) {
        Some(Content::Numbers(cells)) => Some(cells),
        _ => None,
    }
}

impl<'py> Job<'_, 'py> {
    /// Plans every column, so that all limits are checked, and only then writes them.
    pub fn run(&self, mut entries: Vec<Entry<'py>>, main: usize, is_long: bool) -> Result<Padded> {
        let py = self.layout.main.py();
        let no_ids = || Error::column(&self.layout.main.to_string(), "does not hold numbers");
        let mut ids = take_numbers(&mut entries[main], |_| true).ok_or_else(no_ids)?;
        let tokens = Tokens::new(&mut ids)?;
        if self.is_bare || self.task.has_objective() {
            ids.require_flat()?;
        }
        let mut attention = entries.iter_mut().enumerate().find_map(|(at, entry)| {
            take_numbers(entry, |cells| cells.name == ATTENTION).map(|cells| (at, cells))
        });
        let square = attention.take_if(|(_, mask)| tokens.is_flat && is_square(mask));
        if let Some((_, mask)) = &mut attention {
            tokens.unwrap(mask, true)?;
            tokens.require_aligned(mask)?;
        }
        let mask = attention.as_ref().map(|(_, mask)| mask);
        let frame = Frame::new(self.layout, &ids, tokens, mask)?;

        let mut padded = Padded::new(PyDict::new(py).unbind());
        padded.has_own_mask = attention.is_some();
        let mut plans = Vec::with_capacity(entries.len());
        for Entry { key, content } in entries {
            let plan = match content {
                None => Planned::Ready(py.None().into_bound(py)),
                Some(Content::Objects(list)) => Planned::Ready(list.into_any()),
                Some(Content::Numbers(cells)) => self.plan(&frame, cells, mask, &mut padded)?,
            };
            plans.push((key, plan));
        }
        let dtypes =
            if is_long { Dtypes { int: self.dtypes.long, ..self.dtypes } } else { self.dtypes };
        let owns = |leaf| self.framework.owns(leaf);
        let typing =
            self.task.has_objective().then(|| objective_typing(&ids, self.is_bare, owns, dtypes));
        plans[main].1 = Planned::Dense(frame.plan_ids(ids, typing)?);
        if let Some((at, mask)) = attention {
            plans[at].1 = Planned::Dense(frame.plan(mask, None)?.0);
        }
        if let Some((at, mask)) = square {
            // transformers sets such a mask aside, and puts it back last.
            let to = if mask.is_array(0) { plans.len() - 1 } else { at };
            let (key, _) = plans.remove(at);
            plans.insert(to, (key, Planned::Dense(plan_square(mask, frame.width)?)));
        }

        self.write(plans, &frame, padded.columns.bind(py))?;
        padded.extents =
            Some(try_collect(frame.pieces.iter().map(|piece| [piece.at, piece.end()]))?);
        (padded.is_bare, padded.has_padding) = (self.is_bare, frame.is_padded);
        Ok(padded)
    }

    fn plan(
        &self,
        frame: &Frame<'_, 'py>,
        mut cells: Cells<'py>,
        attention: Option<&Cells<'py>>,
        notes: &mut Padded,
    ) -> Result<Planned<'py>> {
        let (labels, pad) = self.labels;
        if self.task.has_objective() && cells.is_ragged() {
            notes.ragged.push(cells.name.clone());
        }
        if cells.name == labels && self.task == Task::Objective {
            // They are only compared with the ids, and an empty list differs as well as any.
            frame.tokens.unwrap(&mut cells, true)?;
            if !frame.tokens.aligns(&cells) {
                return Ok(Planned::Ready(PyList::empty(self.layout.main.py()).into_any()));
            }
        }
        if cells.name == labels && self.task != Task::Any {
            return Ok(Planned::Dense(frame.plan_labels(cells, attention, self.task, pad)?));
        }
        if self.framework == Framework::Torch
            && frame.typing == Typing::Listed
            && !frame.tokens.aligns(&cells)
        {
            cells.squeeze_tensors()?;
        }
        let (dense, is_ambiguous) = frame.plan(cells, attention)?;
        if is_ambiguous {
            notes.ambiguous.push(dense.cells.name.clone());
        }
        Ok(Planned::Dense(dense))
    }

    fn write(
        &self,
        plans: Vec<(Bound<'py, PyAny>, Planned<'py>)>,
        frame: &Frame<'_, 'py>,
        columns: &Bound<'py, PyDict>,
    ) -> Result<()> {
        let py = columns.py();
        for (key, plan) in plans {
            let value = match plan {
                Planned::Ready(value) => value,
                Planned::Dense(mut dense) => {
                    if let Some(size) = self.group {
                        dense.group_rows(size);
                    }
                    dense.finish(py, self.dtypes)?
                }
            };
            columns.set_item(key, value)?;
        }
        let key: &Bound<'py, PyString> = intern!(py, ATTENTION);
        let wants_mask = self.layout.adds_mask && !(self.is_bare && self.task.has_objective());
        if wants_mask && !columns.contains(key)? {
            let rows = frame.pieces.len();
            let dims = match self.group {
                Some(size) => vec![rows / size, size, frame.width],
                None => vec![rows, frame.width],
            };
            let mut mask = Output::new(ATTENTION, self.dtypes.int, &dims)?;
            with_element!(self.dtypes.int, T => write_mask::<T>(mask.values(), &frame.pieces));
            columns.set_item(key, mask.finish(py)?)?;
        }
        Ok(())
    }
}

/// Whether a mask says for each token which others it sees: (n, n), or (heads, n, n).
fn is_square(mask: &Cells<'_>) -> bool {
    mask.shapes.iter().any(|shape| shape.depth() > 2 || shape.depth() == 2 && shape.length() > 1)
}

fn plan_square(mask: Cells<'_>, width: usize) -> Result<Dense<'_>> {
    const ADVICE: &str = "such a mask is only stacked, so build it for the padded width";
    let fits = |shape: &fastcollate_core::shape::Shape| shape.dims().last() == Some(width);
    if let Some(row) = mask.shapes.iter().position(|shape| !fits(shape)) {
        let problem = format!("{} for a width of {width}; {ADVICE}", mask.shapes[row]);
        return Err(Error::cell(row, ATTENTION, problem).into());
    }
    Dense::stacked(mask, Typing::Keep, ADVICE)
}

pub fn write_mask<T: Element>(mask: &mut [T], pieces: &[Piece]) {
    let one = T::from_scalar(Scalar::Bool(true)).unwrap_or(T::zeroed());
    let width = mask.len() / pieces.len();
    for (line, piece) in mask.chunks_exact_mut(width.max(1)).zip(pieces) {
        fill(&mut line[..piece.at], T::zeroed());
        fill(&mut line[piece.at..piece.end()], one);
        fill(&mut line[piece.end()..], T::zeroed());
    }
}
