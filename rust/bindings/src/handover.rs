//! Makes a batch of a collator's columns. In Python this loop would cost a microsecond.

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// A new `batch_class` with the columns. Plain NumPy arrays go through `wrap`, if it is given.
#[pyfunction]
pub fn make_batch<'py>(
    batch_class: &Bound<'py, PyAny>,
    columns: &Bound<'py, PyDict>,
    wrap: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let batch = batch_class.call0()?.cast_into::<PyDict>()?;
    for (name, column) in columns {
        match wrap.filter(|_| column.is_exact_instance_of::<PyUntypedArray>()) {
            Some(wrap) => batch.set_item(name, wrap.call1((column,))?)?,
            None => batch.set_item(name, column)?,
        }
    }
    Ok(batch)
}
