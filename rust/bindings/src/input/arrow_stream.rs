//! Borrows another library's Arrow data, through the Arrow `PyCapsule` interface.

use std::ffi::CStr;
use std::ptr::NonNull;

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi};
use arrow_array::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use arrow_array::{RecordBatch, RecordBatchReader, StructArray};
use arrow_schema::{ArrowError, DataType, SchemaRef};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// The record batches of a table. They share the producer's buffers, and keep them alive.
pub struct ArrowTable {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl ArrowTable {
    /// Reads an object that has `__arrow_c_stream__` or `__arrow_c_array__`.
    ///
    /// The C interface checks nothing, so this does: afterwards every offset is in order and in
    /// bounds, every count of nulls is true, and every string is UTF-8.
    pub fn import(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let table = if source.hasattr("__arrow_c_stream__")? {
            Self::from_stream(source)?
        } else {
            Self::from_array(source)?
        };
        let mut first_row = 0;
        for batch in &table.batches {
            source.py().check_signals()?;
            for (field, column) in table.schema.fields().iter().zip(batch.columns()) {
                column.to_data().validate_full().map_err(|error| {
                    PyValueError::new_err(format!(
                        "row {first_row} or a later one, column '{}': the Arrow data is corrupt \
                         ({error}); build it again",
                        field.name()
                    ))
                })?;
            }
            first_row += batch.num_rows();
        }
        Ok(table)
    }

    fn from_stream(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = source.call_method0("__arrow_c_stream__")?;
        let stream = pointer::<FFI_ArrowArrayStream>(&capsule, c"arrow_array_stream")?;
        // SAFETY: a live capsule of this name holds an `ArrowArrayStream`. `from_raw` moves it out
        // and leaves a released one, which the capsule's destructor then ignores.
        let reader = unsafe { RecordBatchStreamReader::from_raw(stream.as_ptr()) };
        let reader = reader.map_err(|error| unreadable(&error))?;
        let schema = reader.schema();
        let batches = reader.map(|batch| {
            source.py().check_signals()?;
            batch.map_err(|error| unreadable(&error))
        });
        Ok(Self { schema, batches: batches.collect::<PyResult<_>>()? })
    }

    fn from_array(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsules: [Bound<'_, PyAny>; 2] =
            source.call_method0("__arrow_c_array__")?.extract()?;
        let schema = pointer::<FFI_ArrowSchema>(&capsules[0], c"arrow_schema")?;
        let array = pointer::<FFI_ArrowArray>(&capsules[1], c"arrow_array")?;
        // SAFETY: live capsules of these names hold an `ArrowSchema` and an `ArrowArray`. The first
        // is borrowed while `capsules` lives; the second is moved out, as the stream is above.
        let (schema, array) =
            unsafe { (schema.as_ref(), FFI_ArrowArray::from_raw(array.as_ptr())) };
        if array.is_released() || schema.release().is_none() {
            return Err(PyValueError::new_err("the Arrow array was read before; export it again"));
        }
        // SAFETY: neither is released, and the interface promises that the schema is the array's.
        let data = unsafe { from_ffi(array, schema) }.map_err(|error| unreadable(&error))?;
        if !matches!(data.data_type(), DataType::Struct(_)) || data.null_count() > 0 {
            return Err(PyValueError::new_err(format!(
                "an Arrow array of {} with {} nulls is not a table; pass a table or a record batch",
                data.data_type(),
                data.null_count()
            )));
        }
        data.validate().map_err(|error| unreadable(&error))?;
        let batch = RecordBatch::from(StructArray::from(data));
        Ok(Self { schema: batch.schema(), batches: vec![batch] })
    }
}

fn pointer<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> PyResult<NonNull<T>> {
    Ok(capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?.cast())
}

fn unreadable(error: &ArrowError) -> PyErr {
    PyValueError::new_err(format!("the Arrow data can't be read as a table: {error}"))
}
