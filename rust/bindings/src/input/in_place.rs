//! The numbers of a batch whose rows Python has not made.

use fastcollate_core::error::try_vec;
use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::arrow::ArrowNumbers;
use super::value::Value;
use crate::error::Result;

#[derive(FromPyObject)]
pub enum Numbers<'py> {
    Table(Bound<'py, ArrowNumbers>),
    /// Rows of several datasets. They are numbered part after part.
    Mixed(Vec<Part<'py>>),
}

/// A table, if the part has one; its rows; and for each column, its position there or its cells.
#[derive(FromPyObject)]
pub struct Part<'py>(
    Option<Bound<'py, ArrowNumbers>>,
    PyReadonlyArray1<'py, i64>,
    Vec<Bound<'py, PyAny>>,
);

impl<'py> Numbers<'py> {
    pub fn cells(&self, column: usize, name: &str, rows: &[i64]) -> Result<Vec<Value<'py>>> {
        let parts = match self {
            Self::Table(table) => return table.get().cells(column, rows),
            Self::Mixed(parts) => parts,
        };
        let missing = || PyIndexError::new_err("no such row or column");
        let mut all = Vec::new();
        for Part(table, own_rows, columns) in parts {
            let cells = columns.get(column).ok_or_else(missing)?;
            if let Ok(objects) = cells.cast::<PyList>() {
                all.extend(objects.iter().map(|cell| Value::of(&cell)));
            } else {
                let table = table.as_ref().ok_or_else(missing)?.get();
                all.extend(
                    table.cells(cells.extract()?, own_rows.as_slice()?)?.into_iter().map(Ok),
                );
            }
        }
        let mut cells = try_vec(rows.len())?;
        for (row, &at) in rows.iter().enumerate() {
            let cell = usize::try_from(at).ok().and_then(|at| all.get_mut(at));
            let cell = std::mem::replace(cell.ok_or_else(missing)?, Ok(Value::None));
            cells.push(cell.map_err(|fault| fault.at(row, name))?);
        }
        Ok(cells)
    }
}
