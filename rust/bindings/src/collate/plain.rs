//! Entry points that need no tokenizer and apply no rule by a column's name.

use fastcollate_core::Error;
use fastcollate_core::element::{DType, Kind};
use fastcollate_core::typing::Typing;
use fastcollate_core::width::{Padding, Width};
use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::options::side;
use super::rules::separately;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::array::dtype_of;
use crate::input::table::{Column, Naming, Table, snapshot};
use crate::input::value::scalar;
use crate::output::Dense;

fn typing(dtype: Option<&Bound<'_, PyArrayDescr>>) -> Result<Typing> {
    let exactly = |dtype| {
        let unsupported =
            || Error::Batch(format!("dtype must be a bool, integer or float, not {dtype}"));
        Ok(Typing::Exactly(dtype_of(dtype).ok_or_else(unsupported)?))
    };
    dtype.map_or(Ok(Typing::Keep), exactly)
}

#[pyfunction]
pub fn pad<'py>(
    rows: &Bound<'py, PyAny>,
    pad_value: &Bound<'py, PyAny>,
    is_left: bool,
    multiple_of: usize,
    dtype: Option<&Bound<'py, PyArrayDescr>>,
) -> Result<Bound<'py, PyAny>> {
    let py = rows.py();
    let key = intern!(py, "rows").clone().into_any();
    let mut cells = Column::new(key, snapshot(rows, "rows")?).numbers()?;
    // Integers of (1, n) are tokenizers' output, unless other rows show that n counts features.
    let mut nested = cells.shapes.iter().filter(|shape| shape.depth() > 1);
    if cells.kind() == Kind::Int && nested.all(|shape| shape.depth() == 2 && shape.length() == 1) {
        cells.squeeze(|_, shape| shape.depth() == 2)?;
    }
    let width = Width { padding: Padding::Longest, multiple_of };
    let pad = scalar("pad_value", pad_value)?;
    separately(cells, typing(dtype)?, &width, side(is_left), pad)?
        .finish(py, Framework::NumPy.dtypes())
}

/// An aligned copy of any array, tensor or nested list, in the framework's dtype or in `dtype`.
#[pyfunction]
#[pyo3(signature = (name, values, framework, dtype=None))]
pub fn cast<'py>(
    name: &Bound<'py, PyString>,
    values: &Bound<'py, PyAny>,
    framework: Framework,
    dtype: Option<&Bound<'py, PyArrayDescr>>,
) -> Result<Bound<'py, PyAny>> {
    copy_as(name, values, typing(dtype)?, framework)
}

pub fn copy_exactly<'py>(
    name: &Bound<'py, PyString>,
    values: &Bound<'py, PyAny>,
    dtype: DType,
) -> Result<Bound<'py, PyAny>> {
    copy_as(name, values, Typing::Exactly(dtype), Framework::NumPy)
}

fn copy_as<'py>(
    name: &Bound<'py, PyString>,
    values: &Bound<'py, PyAny>,
    typing: Typing,
    framework: Framework,
) -> Result<Bound<'py, PyAny>> {
    let cells = Column::new(name.clone().into_any(), vec![values.clone()]).numbers()?;
    let mut dense = Dense::stacked(cells, typing, "")?;
    dense.ungroup();
    dense.finish(values.py(), framework.dtypes())
}

/// The rows as a dict of lists, with their cells untouched.
#[pyfunction]
pub fn columns<'py>(
    rows: &Bound<'py, PyAny>,
    fields: Option<Vec<Bound<'py, PyAny>>>,
    ids: &Bound<'py, PyString>,
) -> Result<Bound<'py, PyDict>> {
    let table = Table::read(rows, Naming { fields: fields.as_deref(), bare: Some(ids) })?;
    let columns = PyDict::new(rows.py());
    for column in &table.columns {
        columns.set_item(&column.key, column.to_list()?)?;
    }
    Ok(columns)
}

/// Returns the names of the columns in which any row has a value, and the cells of those columns
/// that `only` names.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn some_columns<'py>(
    rows: &Bound<'py, PyAny>,
    ids: &Bound<'py, PyString>,
    only: Vec<String>,
) -> Result<(Vec<String>, Bound<'py, PyDict>)> {
    let table = Table::read(rows, Naming { fields: None, bare: Some(ids) })?;
    let (given, columns) =
        (table.columns.iter().filter(|one| !one.is_blank()), PyDict::new(rows.py()));
    for column in given.clone().filter(|column| only.contains(&column.name)) {
        columns.set_item(&column.key, column.to_list()?)?;
    }
    Ok((given.map(|column| column.name.clone()).collect(), columns))
}
