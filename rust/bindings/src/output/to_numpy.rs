//! Hands a buffer to NumPy without a copy. The array's base owns it from then on.

use std::ptr::null_mut;

use bytemuck::Pod;
use fastcollate_core::element::{DType, Element};
use fastcollate_core::shape::{MAX_DEPTH, check_size};
use fastcollate_core::with_element;
use numpy::npyffi::{NPY_ARRAY_CARRAY, NpyTypes, get_type_object, npy_intp};
use numpy::{PY_ARRAY_API, PyArrayDescrMethods};
use pyo3::prelude::*;

use super::Buffer;
use crate::error::Result;
use crate::input::array::descriptor;

/// Keeps a column's memory out of the pool while any array or tensor refers to it.
#[pyclass(frozen, module = "fastcollate._native")]
struct Owner(#[expect(dead_code)] Buffer);

/// Rows and choices come before a cell's own dimensions.
const MAX_DIMS: usize = MAX_DEPTH + 2;

/// A column that is being written.
pub struct Output {
    buffer: Buffer,
    dtype: DType,
    dims: [npy_intp; MAX_DIMS],
    depth: u8,
}

impl Output {
    pub fn new(column: &str, dtype: DType, shape: &[usize]) -> Result<Self> {
        check_size(column, shape)?;
        let (mut dims, mut depth) = ([0; MAX_DIMS], 0);
        for &dim in shape {
            let too_deep = || fastcollate_core::Error::column(column, "has too many dimensions");
            *dims.get_mut(usize::from(depth)).ok_or_else(too_deep)? = dim.cast_signed();
            depth += 1;
        }
        let buffer = Buffer::new(shape.iter().product::<usize>().saturating_mul(dtype.size()))?;
        Ok(Self { buffer, dtype, dims, depth })
    }

    pub fn values<T: Pod>(&mut self) -> &mut [T] {
        self.buffer.values()
    }

    pub fn written<T: Pod>(&self) -> &[T] {
        self.buffer.written()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The count of its elements.
    pub fn size(&self) -> usize {
        self.written::<u8>().len() / self.dtype.size()
    }

    /// The element at `at`, if it is a whole number.
    pub fn integer(&self, at: usize) -> Option<i64> {
        with_element!(self.dtype, T => i64::from_scalar(self.written::<T>()[at].to_scalar()))
    }

    pub fn finish(mut self, py: Python<'_>) -> Result<Bound<'_, PyAny>> {
        let data = self.buffer.values::<u8>().as_mut_ptr();
        let owner = Bound::new(py, Owner(self.buffer))?;
        // SAFETY: `data` is aligned and holds exactly `dims` elements of `dtype`. It is on the heap,
        // so moving the buffer left it in place, and it lives as long as `owner`, which never
        // touches it and becomes the array's base. Each call steals the reference given to it.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                descriptor(py, self.dtype).into_dtype_ptr(),
                self.depth.into(),
                self.dims.as_mut_ptr(),
                null_mut(),
                data.cast(),
                NPY_ARRAY_CARRAY,
                null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?;
            if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) < 0 {
                return Err(PyErr::fetch(py).into());
            }
            Ok(array)
        }
    }
}
