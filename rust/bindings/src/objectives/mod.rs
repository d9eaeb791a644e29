//! Runs the objectives on a placed batch, one file each.

pub mod causal;
pub mod infilling;
pub mod masked_lm;
pub mod permutation;
pub mod replies;
pub mod spans;
pub mod trim;
pub mod vision;

use std::sync::Arc;

use fastcollate_core::Error;
use fastcollate_core::columns::{ATTENTION, IDS, LABELS, SHIFT_LABELS};
use fastcollate_core::mask::causal::hide_shifted;
use fastcollate_core::mask::{Documents, Draws, Token, Vocabulary};
use fastcollate_core::placement::Placement;
use numpy::{
    PyArray2, PyArrayDyn, PyArrayMethods, PyReadonlyArray1, PyReadonlyArrayDyn, PyReadwriteArray2,
    PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::collate::placed::Placed;
use crate::collate::plain::copy_exactly;
use crate::error::Result;
use crate::output::Output;

pub trait Id: Token + numpy::Element {}

impl Id for i32 {}

impl Id for i64 {}

/// Evaluates `$body` with `$view` as a [`View`] of the batch, in the type that its ids have.
macro_rules! with_view {
    ($py:expr, $placed:expr, $view:pat => $body:expr) => {
        if let Some($view) = $crate::objectives::View::<i64>::of($py, $placed)? {
            $body
        } else if let Some($view) = $crate::objectives::View::<i32>::of($py, $placed)? {
            $body
        } else {
            let problem = "an objective needs rows of int32 or int64";
            Err(fastcollate_core::Error::column("input_ids", problem).into())
        }
    };
}
pub(crate) use with_view;

/// A placed batch, borrowed for a kernel.
pub struct View<'py, T: Id> {
    columns: Bound<'py, PyDict>,
    ids: Bound<'py, PyArray2<T>>,
    placement: Arc<Placement>,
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
    pub fn of(py: Python<'py>, placed: &Placed) -> Result<Option<Self>> {
        let columns = placed.columns.bind(py).clone();
        let ids = columns.get_item(intern!(py, IDS))?;
        let Some(ids) = ids.and_then(|ids| ids.cast_into::<PyArray2<T>>().ok()) else {
            return Ok(None);
        };
        let placement = match &placed.placement {
            Some(placement) if placement.dims() == ids.shape() => placement.clone(),
            Some(_) => return Err(Error::column(IDS, "changed after it was padded").into()),
            None => Arc::new(Placement::stacked(IDS, ids.shape()[0], ids.shape()[1])?),
        };
        let mut view = Self { columns, ids, placement, attention: None };
        // A mask of more dimensions says which tokens see each other, not which are real.
        let key = intern!(py, ATTENTION);
        let is_flat =
            |mask: Bound<'_, PyAny>| mask.cast::<PyUntypedArray>().is_ok_and(|m| m.ndim() == 2);
        if !placed.mask_hides_only_padding && view.columns.get_item(key)?.is_some_and(is_flat) {
            view.attention = view.column(key)?;
        }
        Ok(Some(view))
    }

    pub fn py(&self) -> Python<'py> {
        self.ids.py()
    }

    pub fn documents(&self) -> Result<Documents<'_, T>> {
        let attention = self.attention.as_ref().map(Values::slice).transpose()?;
        Ok(Documents::new(&self.placement, attention)?)
    }

    /// Calls `kernel` with the ids, which it may change.
    pub fn with_ids<R>(&self, kernel: impl FnOnce(&mut [T]) -> Result<R>) -> Result<R> {
        let mut ids: PyReadwriteArray2<'py, T> = self.ids.try_readwrite().map_err(PyErr::from)?;
        kernel(ids.as_slice_mut().map_err(PyErr::from)?)
    }

    /// Another column, if the batch has it. One of another dtype is converted.
    fn array(&self, key: &Bound<'py, PyString>) -> Result<Option<Bound<'py, PyArrayDyn<T>>>> {
        let Some(mut column) = self.columns.get_item(key)?.filter(|column| !column.is_none())
        else {
            return Ok(None);
        };
        if !column.cast::<PyArrayDyn<T>>().is_ok_and(PyUntypedArrayMethods::is_c_contiguous) {
            column = copy_exactly(key, &column, T::DTYPE)?;
        }
        Ok(Some(column.cast_into().map_err(PyErr::from)?))
    }

    pub fn column(&self, key: &Bound<'py, PyString>) -> Result<Option<Values<'py, T>>> {
        let borrow = |array: Bound<'py, PyArrayDyn<T>>| array.try_readonly().map(Values);
        Ok(self.array(key)?.map(borrow).transpose().map_err(PyErr::from)?)
    }

    /// Calls `kernel` with the labels, which it may change.
    pub fn with_labels(&self, kernel: impl FnOnce(&mut [T])) -> Result<()> {
        let key = intern!(self.py(), LABELS);
        let array = self.array(key)?.ok_or_else(|| Error::cell(0, LABELS, "missing"))?;
        self.change(key, &array, kernel)
    }

    /// If the rows have `shift_labels`, hides those of the tokens that are `hidden` in `column`.
    pub fn hide_shift_labels(&self, column: &[T], hidden: T) -> Result<()> {
        let key = intern!(self.py(), SHIFT_LABELS);
        let Some(array) = self.array(key)? else { return Ok(()) };
        self.change(key, &array, |shifted| hide_shifted(&self.placement, shifted, column, hidden))
    }

    fn change(
        &self,
        key: &Bound<'py, PyString>,
        array: &Bound<'py, PyArrayDyn<T>>,
        kernel: impl FnOnce(&mut [T]),
    ) -> Result<()> {
        let mut values = array.try_readwrite().map_err(PyErr::from)?;
        let values = values.as_slice_mut()?;
        self.documents()?.check(key.to_str()?, values)?;
        kernel(values);
        Ok(self.columns.set_item(key, array)?)
    }

    /// A new column of the ids' type and shape.
    pub fn output(&self, name: &str) -> Result<Output> {
        Output::new(name, T::DTYPE, &self.placement.dims())
    }

    pub fn set(&self, name: &str, output: Output) -> Result<()> {
        Ok(self.columns.set_item(PyString::intern(self.py(), name), output.finish(self.py())?)?)
    }
}

/// `fastcollate.collators.shared.draws.Draws`.
#[derive(FromPyObject)]
pub struct DrawOptions(u64, u64, Option<u64>);

impl From<DrawOptions> for Draws {
    fn from(DrawOptions(low, high, batch): DrawOptions) -> Self {
        Self { key: [low, high], batch }
    }
}

/// `fastcollate.collators.shared.vocabulary.Vocabulary`.
#[derive(FromPyObject)]
pub struct VocabularyArrays<'py>(PyReadonlyArray1<'py, u8>, PyReadonlyArray1<'py, u32>);

impl VocabularyArrays<'_> {
    pub fn borrow(&self) -> PyResult<Vocabulary<'_>> {
        Ok(Vocabulary { flags: self.0.as_slice()?, ordinary: self.1.as_slice()? })
    }
}
