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

use super::imported::MEMMAP;
use super::memory::Memory;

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

/// The array itself if it has a [`memory`] of `dtype`, and else a copy that has.
fn contiguous<'py>(
    array: &Bound<'py, PyUntypedArray>,
    dtype: DType,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    // SAFETY: only the dtype is looked at.
    if unsafe { memory(array) }.is_some_and(|memory| memory.dtype == dtype) {
        return Ok(array.clone());
    }
    let py = array.py();
    let numpy = py.import(intern!(py, "numpy"))?;
    let view = numpy.call_method1(intern!(py, "asarray"), (array,))?;
    let copy =
        view.call_method1(intern!(py, "astype"), (descriptor(py, dtype), intern!(py, "C")))?;
    Ok(copy.cast_into()?)
}

/// Calls `read` with the array's values as `dtype`. NumPy first copies an array of any other layout.
///
/// # Safety
/// `read` runs no Python code.
pub unsafe fn with_bytes<R>(
    array: &Bound<'_, PyUntypedArray>,
    dtype: DType,
    read: impl FnOnce(&[u8]) -> R,
) -> PyResult<R> {
    let array = contiguous(array, dtype)?;
    // SAFETY: the memory is used only by `read`.
    let found = unsafe { memory(&array) }.filter(|memory| memory.dtype == dtype);
    let no_copy = || PyValueError::new_err("NumPy made no contiguous copy of a row");
    found.map(|memory| read(memory.bytes)).ok_or_else(no_copy)
}

/// Whether it is an `ndarray` or a `memmap`. Another subclass's values, such as a masked array's,
/// need not be those in its memory.
pub fn is_plain(object: &Bound<'_, PyAny>) -> bool {
    as_plain(object).is_some() || MEMMAP.includes(object) && MEMMAP.is_class_of(object)
}

/// The array, if it is plain. It runs no Python code, so it knows a `memmap` only after [`is_plain`].
#[inline(always)]
pub fn as_plain<'a, 'py>(object: &'a Bound<'py, PyAny>) -> Option<&'a Bound<'py, PyUntypedArray>> {
    let is_plain = object.is_exact_instance_of::<PyUntypedArray>() || MEMMAP.is_class_of(object);
    // SAFETY: both classes are arrays.
    is_plain.then(|| unsafe { object.cast_unchecked() })
}

/// Where the array's first element is, for prefetching.
#[inline(always)]
pub(super) fn address(array: &Bound<'_, PyUntypedArray>) -> *const u8 {
    // SAFETY: a live array has this field.
    unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// The array's own memory, if it is laid out as a [`Memory`] is.
///
/// # Safety
/// See [`Memory`].
#[inline(always)]
pub(super) unsafe fn memory<'a>(array: &'a Bound<'_, PyUntypedArray>) -> Option<Memory<'a>> {
    // SAFETY: an array keeps its descriptor alive. If it is C-contiguous it has `len` bytes at
    // `data`, and keeps them while no Python code runs.
    unsafe {
        let fields = &*_PyArray_GET_ITEM_DATA(array.as_array_ptr());
        let descriptor =
            Borrowed::from_ptr(array.py(), fields.descr.cast()).cast_unchecked::<PyArrayDescr>();
        let (dtype, dims, data) = (dtype_of(&descriptor)?, array.shape(), fields.data.cast::<u8>());
        if descriptor.is_native_byteorder() == Some(false) || !array.is_c_contiguous() {
            return None;
        }
        let len = dtype.size() * if let [length] = *dims { length } else { dims.iter().product() };
        let bytes = match len {
            0 => bytemuck::cast_slice::<u64, u8>(&[]),
            _ if data.addr() & (dtype.size() - 1) != 0 => return None,
            _ => std::slice::from_raw_parts(data, len),
        };
        Some(Memory { bytes, dtype, dims })
    }
}
