//! Keeps a fork from leaving a cache half set.
//!
//! PyO3 fills a `PyOnceLock` by letting go of the GIL, taking the lock, and waiting for the GIL. If
//! another thread forks just then, the child waits for that lock for ever. So our own caches never
//! let go of the GIL, and those of PyO3 and rust-numpy are filled at import.

use fastcollate_core::element::DType;
use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, dtype};
use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyMapping, PySequence, PyString};

use crate::output::Output;

/// Use this in place of `pyo3::intern!`.
macro_rules! intern {
    ($py:expr, $text:expr) => {{
        static CACHE: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::types::PyString>> =
            pyo3::sync::PyOnceLock::new();
        $crate::first_use::interned(&CACHE, $py, $text)
    }};
}

#[inline]
pub fn interned<'py>(
    cache: &'static PyOnceLock<Py<PyString>>,
    py: Python<'py>,
    text: &str,
) -> &'py Bound<'py, PyString> {
    loop {
        if let Some(string) = cache.get(py) {
            return string.bind(py);
        }
        // Losing a race to set it stores the same string.
        let _ = cache.set(py, PyString::intern(py, text).unbind());
    }
}

/// Uses once everything of our dependencies' that they set up on first use.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let array = Output::new("", DType::I64, &[1])?.finish(py)?;
    array.cast::<PyArray1<i64>>()?.try_readonly()?;
    let descriptor = dtype::<i64>(py);
    std::hint::black_box(descriptor.itemsize());
    descriptor.typeobj().module()?;
    descriptor.typeobj().name()?;
    py.get_type::<PyMapping>();
    py.get_type::<PySequence>();
    py.get_type::<PanicException>();
    Ok(())
}
