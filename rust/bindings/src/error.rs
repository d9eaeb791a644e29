//! The one place where the core's errors become Python's.

use fastcollate_core::Error;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Failure>;

pub enum Failure {
    Core(Box<Error>),
    Python(PyErr),
}

impl Failure {
    /// For an error about cells that were regrouped. `restate` gets its row and its problem.
    #[cold]
    #[must_use]
    pub fn restated(self, restate: impl FnOnce(usize, String) -> (usize, String)) -> Self {
        let Self::Core(error) = self else { return self };
        let Error::Cell { row, column, problem } = *error else { return Self::Core(error) };
        let (row, problem) = restate(row, problem);
        Error::Cell { row, column, problem }.into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Core(Box::new(error))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<numpy::AsSliceError> for Failure {
    fn from(error: numpy::AsSliceError) -> Self {
        Self::Python(error.into())
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(error) => error,
            Failure::Core(error) => match *error {
                Error::OutOfMemory(_) => PyMemoryError::new_err(error.to_string()),
                Error::Cell { row, column, problem } => row_error(problem, Some(row), Some(column)),
                Error::Column { column, problem } => row_error(problem, None, Some(column)),
                Error::Row { row, problem } => row_error(problem, Some(row), None),
                _ => PyValueError::new_err(error.to_string()),
            },
        }
    }
}

/// Python's `RowError`, or whatever went wrong in making it.
#[cold]
fn row_error(problem: String, row: Option<usize>, column: Option<String>) -> PyErr {
    Python::attach(|py| {
        let class = py.import("fastcollate.base.errors")?.getattr("RowError")?;
        class.call1((problem, row, column)).map(PyErr::from_value)
    })
    .unwrap_or_else(|error| error)
}
