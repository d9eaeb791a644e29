//! Hands an Arrow array to Python without copying it.

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use arrow_data::ArrayData;
use arrow_schema::FieldRef;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// What `pyarrow.array` takes over. The buffers live until the last reader lets go of them.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct ArrowArray {
    /// Its metadata names the extension type, if there is one.
    pub field: FieldRef,
    pub data: ArrayData,
}

#[pymethods]
impl ArrowArray {
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<(Bound<'py, PyCapsule>, Bound<'py, PyCapsule>)> {
        // The interface lets a producer ignore the request, and leave casting to the reader.
        let _ = requested_schema;
        let schema = FFI_ArrowSchema::try_from(&self.field)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok((
            PyCapsule::new_with_value(py, schema, c"arrow_schema")?,
            PyCapsule::new_with_value(py, FFI_ArrowArray::new(&self.data), c"arrow_array")?,
        ))
    }
}
