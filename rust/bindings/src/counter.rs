//! An atomic counter in memory that processes share, which Python offers only with a lock.

use std::sync::atomic::{AtomicU64, Ordering};

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE};
use numpy::{PyArray1, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

/// Adds one to `counters[index]`, and returns what it was.
#[pyfunction]
pub fn fetch_add(counters: &Bound<'_, PyArray1<u64>>, index: usize) -> PyResult<u64> {
    let counter = counters.data().wrapping_add(index);
    // SAFETY: `counters` is a live array.
    let flags = unsafe { (*_PyArray_GET_ITEM_DATA(counters.as_array_ptr())).flags };
    let is_usable =
        index < counters.len() && counters.is_c_contiguous() && flags & NPY_ARRAY_WRITEABLE != 0;
    if !is_usable || !counter.cast::<AtomicU64>().is_aligned() {
        return Err(PyIndexError::new_err("no such counter"));
    }
    // SAFETY: the pointer is aligned and inside a writable array, which outlives this call.
    Ok(unsafe { AtomicU64::from_ptr(counter) }.fetch_add(1, Ordering::SeqCst))
}
