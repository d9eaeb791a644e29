//! Remembers a function's last results, where no change to an argument could make one stale.
//!
//! `functools.lru_cache` would refuse a list, would miss a change to a tensor, and spends a
//! microsecond on hashing a collator's fields.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyTuple};

const MOST_CALLS: usize = 8;
/// How many levels of tuples may lie within an argument.
const MOST_DEPTH: u8 = 3;

#[pyclass(frozen, module = "fastcollate._native")]
pub struct Memoized {
    function: Py<PyAny>,
    /// Arguments and results, newest first. The lock is only ever tried, never waited for: after
    /// a fork its holder may no longer exist.
    calls: Mutex<Vec<(Py<PyTuple>, Py<PyAny>)>>,
}

#[pymethods]
impl Memoized {
    #[new]
    fn new(function: Py<PyAny>) -> Self {
        Self { function, calls: Mutex::new(Vec::new()) }
    }

    #[pyo3(signature = (*arguments))]
    fn __call__<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        let py = arguments.py();
        if let Ok(calls) = self.calls.try_lock()
            && let Some((_, result)) =
                calls.iter().find(|call| are_same(call.0.bind(py), arguments))
        {
            return Ok(result.bind(py).clone());
        }
        let result = self.function.bind(py).call1(arguments)?;
        if are_constant(arguments, MOST_DEPTH)
            && let Ok(mut calls) = self.calls.try_lock()
        {
            calls.truncate(MOST_CALLS - 1);
            calls.insert(0, (arguments.clone().unbind(), result.clone().unbind()));
        }
        Ok(result)
    }
}

fn is_number_or_text(value: &Bound<'_, PyAny>) -> bool {
    value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyFloat>()
}

fn are_constant(values: &Bound<'_, PyTuple>, depth: u8) -> bool {
    values.as_slice().iter().all(|value| {
        value.is_none()
            || value.is_exact_instance_of::<PyBool>()
            || is_number_or_text(value)
            || depth > 0 && value.cast().is_ok_and(|inner| are_constant(inner, depth - 1))
    })
}

/// Equal, and of the same types. `known` is constant, so no Python code runs.
fn are_same(known: &Bound<'_, PyTuple>, given: &Bound<'_, PyTuple>) -> bool {
    let is_same = |(known, given): (&Bound<'_, PyAny>, &Bound<'_, PyAny>)| {
        known.is(given)
            || known.get_type_ptr() == given.get_type_ptr()
                && match (known.cast(), given.cast()) {
                    (Ok(known), Ok(given)) => are_same(known, given),
                    _ => is_number_or_text(known) && known.eq(given).unwrap_or(false),
                }
    };
    known.len() == given.len() && known.as_slice().iter().zip(given.as_slice()).all(is_same)
}
