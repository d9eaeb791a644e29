//! Reads NumPy arrays in place.

use std::ffi::{c_int, c_long};

use fastcollate_core::element::{DType, f16};
use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_TYPES, NpyTypes, get_type_object};
use numpy::{
    PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods, dtype,
};
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

/// `None` for strings, objects, complex numbers, dates, long doubles and extension types.
#[inline(always)]
pub fn dtype_of(descriptor: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    use DType::{Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    const LONG: [DType; 2] = if size_of::<c_long>() == 8 { [I64, U64] } else { [I32, U32] };
    /// In the order of `NPY_TYPES`, which is part of NumPy's ABI.
    const BY_NUMBER: [DType; 13] =
        [Bool, I8, U8, I16, U16, I32, U32, LONG[0], LONG[1], I64, U64, F32, F64];
    match descriptor.num() {
        number if number == NPY_TYPES::NPY_HALF as c_int => Some(F16),
        number => BY_NUMBER.get(usize::try_from(number).ok()?).copied(),
    }
}

pub fn descriptor(py: Python<'_>, of: DType) -> Bound<'_, PyArrayDescr> {
    match of {
        DType::Bool => dtype::<bool>(py),
        DType::I8 => dtype::<i8>(py),
        DType::I16 => dtype::<i16>(py),
        DType::I32 => dtype::<i32>(py),
        DType::I64 => dtype::<i64>(py),
        DType::U8 => dtype::<u8>(py),
        DType::U16 => dtype::<u16>(py),
        DType::U32 => dtype::<u32>(py),
        DType::U64 => dtype::<u64>(py),
        DType::F16 => dtype::<f16>(py),
        DType::F32 => dtype::<f32>(py),
        DType::F64 => dtype::<f64>(py),
    }
}

/// A NumPy scalar as an array of no dimensions; `None` for any other object.
pub fn from_scalar<'py>(
    object: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyUntypedArray>>> {
    let py = object.py();
    // SAFETY: `PyArray_FromScalar` is given a NumPy scalar, as checked, and returns a new array.
    unsafe {
        let generic = get_type_object(py, NpyTypes::PyGenericArrType_Type);
        if ffi::PyObject_TypeCheck(object.as_ptr(), generic) == 0 {
            return Ok(None);
        }
        let array = PY_ARRAY_API.PyArray_FromScalar(py, object.as_ptr(), std::ptr::null_mut());
        Ok(Some(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked()))
    }
}

/// Calls `read` with the array's values as `dtype`: aligned, in C order and in this CPU's byte
/// order. `read` must not call into Python. NumPy first copies an array of any other layout.
pub fn with_bytes<R>(
    array: &Bound<'_, PyUntypedArray>,
    dtype: DType,
    read: impl FnOnce(&[u8]) -> R,
) -> PyResult<R> {
    if let Some(bytes) = plain_bytes(array, dtype) {
        return Ok(read(bytes));
    }
    let py = array.py();
    let numpy = py.import(intern!(py, "numpy"))?;
    let view = numpy.call_method1(intern!(py, "asarray"), (array,))?;
    let copy =
        view.call_method1(intern!(py, "astype"), (descriptor(py, dtype), intern!(py, "C")))?;
    let bytes = plain_bytes(copy.cast()?, dtype);
    bytes.map(read).ok_or_else(|| PyValueError::new_err("NumPy made no contiguous copy of a row"))
}

/// The array's own bytes, if they are as [`with_bytes`] gives them. No Python code may run while
/// they are in use.
#[inline(always)]
pub(super) fn plain_bytes<'a>(
    array: &'a Bound<'_, PyUntypedArray>,
    dtype: DType,
) -> Option<&'a [u8]> {
    let descriptor = array.dtype();
    let is_native = descriptor.is_native_byteorder() != Some(false);
    if !is_native || !array.is_c_contiguous() || dtype_of(&descriptor) != Some(dtype) {
        return None;
    }
    let len = array.len() * dtype.size();
    if len == 0 {
        return Some(bytemuck::cast_slice::<u64, u8>(&[]));
    }
    // SAFETY: a C-contiguous array has `len` bytes at `data`, and keeps them while it is borrowed
    // and no Python code runs. Another thread's writes can change the numbers read, as they would
    // for NumPy itself, but no number from an array is used as an address.
    unsafe {
        let data = (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast::<u8>();
        data.addr().is_multiple_of(dtype.size()).then(|| std::slice::from_raw_parts(data, len))
    }
}
