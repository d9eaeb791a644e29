//! Runs the objectives on a padded batch, one file each.

pub mod causal;
pub mod permutation;
pub mod replies;
pub mod spans;
pub mod tokens;
pub mod trim;

use fastcollate_core::Error;
use fastcollate_core::error::try_collect;
use fastcollate_core::mask::{Draws, Grid, Token, Vocabulary};
use numpy::{
    PyArray2, PyArrayDyn, PyArrayMethods, PyReadonlyArray1, PyReadonlyArrayDyn, PyReadwriteArray2,
    PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::collate::padding::Padded;
use crate::collate::plain::copy_exactly;
use crate::error::Result;
use crate::output::Output;

pub trait Id: Token + numpy::Element {}

impl Id for i32 {}

impl Id for i64 {}

/// Evaluates `$body` with `$view` as a [`View`] of the batch, in the type that its ids have.
macro_rules! with_view {
    ($py:expr, $padded:expr, $view:pat => $body:expr) => {
        if let Some($view) = $crate::objectives::View::<i64>::of($py, $padded)? {
            $body
        } else if let Some($view) = $crate::objectives::View::<i32>::of($py, $padded)? {
            $body
        } else {
            let problem = "an objective needs rows of int32 or int64";
            Err(fastcollate_core::Error::column("input_ids", problem).into())
        }
    };
}
pub(crate) use with_view;

/// A padded batch, borrowed for a kernel.
pub struct View<'py, T: Id> {
    columns: Bound<'py, PyDict>,
    ids: Bound<'py, PyArray2<T>>,
    extents: Vec<[usize; 2]>,
    attention: Option<Values<'py, T>>,
}

/// A column in the type of the ids.
pub struct Values<'py, T: Id>(PyReadonlyArrayDyn<'py, T>);

impl<T: Id> Values<'_, T> {
    pub fn slice(&self) -> Result<&[T]> {
        Ok(self.0.as_slice().map_err(PyErr::from)?)
    }
}

impl<'py, T: Id> View<'py, T> {
    /// `None` if the ids have another type.
    pub fn of(py: Python<'py>, padded: &Padded) -> Result<Option<Self>> {
        let columns = padded.columns.bind(py).clone();
        let ids = columns.get_item(intern!(py, "input_ids"))?;
        let Some(ids) = ids.and_then(|ids| ids.cast_into::<PyArray2<T>>().ok()) else {
            return Ok(None);
        };
        let extents = match &padded.extents {
            Some(extents) => try_collect(extents.iter().copied())?,
            None => try_collect(std::iter::repeat_n([0, ids.shape()[1]], ids.shape()[0]))?,
        };
        let mut view = Self { columns, ids, extents, attention: None };
        // A mask of more dimensions says which tokens see each other, not which are real.
        let key = intern!(py, "attention_mask");
        let is_flat =
            |mask: Bound<'_, PyAny>| mask.cast::<PyUntypedArray>().is_ok_and(|m| m.ndim() == 2);
        if view.columns.get_item(key)?.is_some_and(is_flat) {
            view.attention = view.column(key)?;
        }
        Ok(Some(view))
    }

    pub fn py(&self) -> Python<'py> {
        self.ids.py()
    }

    pub fn grid(&self) -> Result<Grid<'_, T>> {
        let attention = self.attention.as_ref().map(Values::slice).transpose()?;
        let grid = Grid::new(self.ids.shape()[1], &self.extents, attention)?;
        if grid.rows() != self.ids.shape()[0] {
            return Err(Error::column("input_ids", "changed after it was padded").into());
        }
        Ok(grid)
    }

    /// Calls `kernel` with the ids, which it may change.
    pub fn with_ids<R>(&self, kernel: impl FnOnce(&mut [T]) -> Result<R>) -> Result<R> {
        let mut ids: PyReadwriteArray2<'py, T> = self.ids.try_readwrite().map_err(PyErr::from)?;
        kernel(ids.as_slice_mut().map_err(PyErr::from)?)
    }

    /// Another column, if the batch has it. One of another dtype is converted.
    pub fn column(&self, key: &Bound<'py, PyString>) -> Result<Option<Values<'py, T>>> {
        let Some(mut column) = self.columns.get_item(key)?.filter(|column| !column.is_none())
        else {
            return Ok(None);
        };
        if !column.cast::<PyArrayDyn<T>>().is_ok_and(PyUntypedArrayMethods::is_c_contiguous) {
            column = copy_exactly(key, &column, T::DTYPE)?;
        }
        let array = column.cast_into::<PyArrayDyn<T>>().map_err(PyErr::from)?;
        Ok(Some(Values(array.try_readonly().map_err(PyErr::from)?)))
    }

    /// A new column of the ids' type, with a row of `width` for each of theirs.
    pub fn output(&self, name: &str, width: usize) -> Result<Output> {
        Output::new(name, T::DTYPE, &[self.extents.len(), width])
    }

    pub fn set(&self, name: &str, output: Output) -> Result<()> {
        Ok(self.columns.set_item(PyString::intern(self.py(), name), output.finish(self.py())?)?)
    }
}

/// `fastcollate.masking.draws.Draws`.
#[derive(FromPyObject)]
pub struct DrawOptions(u64, u64, Option<u64>);

impl From<DrawOptions> for Draws {
    fn from(DrawOptions(low, high, batch): DrawOptions) -> Self {
        Self { key: [low, high], batch }
    }
}

/// `fastcollate.masking.vocabulary.Vocabulary`.
#[derive(FromPyObject)]
pub struct VocabularyArrays<'py>(PyReadonlyArray1<'py, u8>, PyReadonlyArray1<'py, u32>);

impl VocabularyArrays<'_> {
    pub fn borrow(&self) -> PyResult<Vocabulary<'_>> {
        Ok(Vocabulary { flags: self.0.as_slice()?, ordinary: self.1.as_slice()? })
    }
}
