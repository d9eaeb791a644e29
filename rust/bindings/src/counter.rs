//! An atomic counter in memory that processes share, which Python offers only with a lock.

use std::sync::atomic::{AtomicU64, Ordering};

use numpy::{PyArray1, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

/// Adds one to `counters[index]`, and returns what it was.
#[pyfunction]
pub fn fetch_add(counters: &Bound<'_, PyArray1<u64>>, index: usize) -> PyResult<u64> {
    let counter = counters.data().wrapping_add(index);
    let is_usable = index < counters.len() && counters.is_c_contiguous();
    if !is_usable || !counter.cast::<AtomicU64>().is_aligned() {
        return Err(PyIndexError::new_err("no such counter"));
    }
    // SAFETY: the pointer is aligned and inside an array that outlives this call, as checked above.
    Ok(unsafe { AtomicU64::from_ptr(counter) }.fetch_add(1, Ordering::SeqCst))
}
