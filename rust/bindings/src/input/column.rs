//! One key across the rows of a batch.

use fastcollate_core::Error;
use fastcollate_core::error::try_collect;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

use super::cells::{Cells, Holds};
use super::imported::TENSOR;
use super::libtorch::Libtorch;
use super::tensor;
use super::value::Value;
use crate::error::Result;

/// How many rows ahead a tensor's header is fetched.
const TENSORS_AHEAD: usize = 4;

pub struct Column<'py> {
    pub key: Bound<'py, PyAny>,
    pub name: String,
    source: Source<'py>,
}

enum Source<'py> {
    /// One object for each row; `None` where the row lacks the key.
    Objects(Vec<Bound<'py, PyAny>>),
    /// Numbers that no Python object holds.
    Values(Vec<Value<'py>>),
    /// Row 0 lacks the key. These rows have it, and there is at least one.
    Stray(Vec<(usize, Bound<'py, PyAny>)>),
}

pub enum Content<'py> {
    Numbers(Cells<'py>),
    /// Strings or other objects, as they came.
    Objects(Bound<'py, PyList>),
}

impl<'py> Column<'py> {
    pub fn new(key: Bound<'py, PyAny>, cells: Vec<Bound<'py, PyAny>>) -> Self {
        Self::of(key, Source::Objects(cells))
    }

    pub fn of_values(key: Bound<'py, PyAny>, cells: Vec<Value<'py>>) -> Self {
        Self::of(key, Source::Values(cells))
    }

    pub fn stray(key: Bound<'py, PyAny>, cells: Vec<(usize, Bound<'py, PyAny>)>) -> Self {
        Self::of(key, Source::Stray(cells))
    }

    fn of(key: Bound<'py, PyAny>, source: Source<'py>) -> Self {
        let name = key
            .cast::<PyString>()
            .map_or_else(|_| key.to_string(), |name| name.to_string_lossy().into());
        Self { key, name, source }
    }

    /// Each row's object, unless the numbers are Arrow's or row 0 lacks the key.
    pub fn cells(&self) -> Option<&[Bound<'py, PyAny>]> {
        match &self.source {
            Source::Objects(cells) => Some(cells),
            _ => None,
        }
    }

    /// The cells that are Python objects other than `None`.
    fn objects(&self) -> impl Iterator<Item = &Bound<'py, PyAny>> {
        let cells = match &self.source {
            Source::Objects(cells) => cells.as_slice(),
            Source::Values(_) => &[],
            Source::Stray(cells) => std::slice::from_ref(&cells[0].1),
        };
        cells.iter().filter(|cell| !cell.is_none())
    }

    fn first(&self) -> Option<&Bound<'py, PyAny>> {
        self.objects().next()
    }

    /// The first row whose cell is `None`, or the first whose cell is not.
    fn find(&self, is_none: bool) -> Option<usize> {
        match &self.source {
            Source::Objects(cells) => cells.iter().position(|cell| cell.is_none() == is_none),
            Source::Values(cells) => {
                cells.iter().position(|cell| matches!(cell, Value::None) == is_none)
            }
            Source::Stray(cells) => Some(if is_none { 0 } else { cells[0].0 }),
        }
    }

    /// A value for each of the `rows`, which is `None` where a row has none.
    pub fn values(&self, rows: usize) -> Result<Vec<Value<'py>>> {
        let mut values = try_collect(std::iter::repeat_n(Value::None, rows))?;
        let mut read = |(row, cell): (usize, &Bound<'py, PyAny>)| {
            values[row] = Value::of(cell).map_err(|fault| fault.at(row, &self.name))?;
            Result::Ok(())
        };
        match &self.source {
            Source::Objects(cells) => cells.iter().enumerate().try_for_each(read)?,
            Source::Stray(cells) => cells.iter().try_for_each(|(row, cell)| read((*row, cell)))?,
            Source::Values(cells) => values.clone_from_slice(cells),
        }
        Ok(values)
    }

    pub fn is_complete(&self) -> bool {
        self.find(true).is_none()
    }

    pub fn is_blank(&self) -> bool {
        self.find(false).is_none()
    }

    /// Whether it has strings, and nothing else but `None`.
    pub fn is_text(&self) -> bool {
        self.first().is_some() && self.objects().all(PyAnyMethods::is_instance_of::<PyString>)
    }

    /// Whether its cells are tensors that NumPy can't view. If so, all are fit for torch to read.
    pub fn needs_torch(&self) -> Result<bool> {
        let Some(first) = self.first().filter(|cell| TENSOR.includes(cell)) else {
            return Ok(false);
        };
        let first_row = self.find(false).unwrap_or(0);
        if tensor::suits_numpy(first).map_err(|fault| fault.at(first_row, &self.name))? {
            return Ok(false);
        }
        for (row, cell) in self.cells().unwrap_or_default().iter().enumerate() {
            let checked = if TENSOR.includes(cell) {
                tensor::checked(cell).map(drop)
            } else {
                Value::of(cell).map(drop)
            };
            checked.map_err(|fault| fault.at(row, &self.name))?;
        }
        Ok(true)
    }

    /// Refuses a key that is missing or `None` in some rows only.
    fn check_complete(&self) -> Result<()> {
        let Some((absent, present)) = self.find(true).zip(self.find(false)) else { return Ok(()) };
        let problem = format!(
            "missing or None, but row {present} has a value; give every row the same columns"
        );
        Err(Error::cell(absent, &self.name, problem).into())
    }

    pub fn to_list(&self) -> Result<Bound<'py, PyList>> {
        self.check_complete()?;
        let list = PyList::empty(self.key.py());
        match &self.source {
            Source::Objects(cells) => cells.iter().try_for_each(|cell| list.append(cell))?,
            Source::Values(cells) => {
                cells.iter().try_for_each(|cell| list.append(cell.to_python(list.py())?))?;
            }
            Source::Stray(..) => {}
        }
        Ok(list)
    }

    /// Numbers if any cell has them, and then all must.
    pub fn content(&self) -> Result<Content<'py>> {
        match self.read()? {
            (cells, None) => Ok(Content::Numbers(cells)),
            (cells, Some(_)) if cells.leaves.is_empty() => Ok(Content::Objects(self.to_list()?)),
            (_, Some(error)) => Err(error.into()),
        }
    }

    pub fn numbers(&self) -> Result<Cells<'py>> {
        let (cells, error) = self.read()?;
        error.map_or(Ok(cells), |error| Err(error.into()))
    }

    /// The cells, and what to say of the first that holds something other than numbers.
    fn read(&self) -> Result<(Cells<'py>, Option<Error>)> {
        self.check_complete()?;
        let rows = match &self.source {
            Source::Objects(objects) => objects.len(),
            Source::Values(values) => values.len(),
            Source::Stray(..) => 0,
        };
        let (mut cells, mut error) = (Cells::new(&self.name, rows)?, None);
        let tensors =
            self.cells().filter(|cells| cells.first().is_some_and(|cell| TENSOR.is_class_of(cell)));
        let tensors = tensors.zip(Libtorch::loaded(self.key.py()));
        for row in 0..rows {
            if let Some((objects, torch)) = tensors {
                objects.get(row + TENSORS_AHEAD).inspect(|next| torch.prefetch(next));
            }
            let holds = match &self.source {
                Source::Objects(objects) if cells.push_plain(&objects[row]) => continue,
                Source::Values(values) if cells.push_run(&values[row]) => continue,
                Source::Objects(objects) => cells.push_object(&objects[row])?,
                Source::Values(values) => cells.push(&values[row])?,
                Source::Stray(..) => continue,
            };
            if let (Holds::Other(found), None) = (holds, &error) {
                let problem = format!("expected numbers, found {}", found.describe());
                error = Some(Error::cell(row, &self.name, problem));
            }
        }
        Ok((cells, error))
    }
}
