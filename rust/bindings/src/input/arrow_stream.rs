//! Borrows another library's Arrow data, through the Arrow `PyCapsule` interface.
//!
//! arrow-rs has a reader for streams, but it builds arrays from data that nothing has checked, and
//! panics if a child is too short. It also drops the nulls of a stream's own structs.

use std::ffi::{CStr, c_int};
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchOptions, StructArray};
use arrow_schema::{DataType, Schema, SchemaRef};
use fastcollate_core::Error;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::Failure;

/// Arrow's own limit. Importing and checking an array recurse, and so could overflow the stack.
const MAX_NESTING: usize = 64;

/// The record batches of a table. They share the producer's buffers, and keep them alive.
pub struct ArrowTable {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl ArrowTable {
    /// Reads an object that has `__arrow_c_stream__` or `__arrow_c_array__`.
    ///
    /// The C interface checks nothing, so this does: afterwards every offset is in order and in
    /// bounds, every count of nulls is true, and every string is UTF-8. The interface does not say
    /// how large a buffer is, so there the producer has to be trusted.
    pub fn import(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        if source.hasattr("__arrow_c_stream__")? {
            Self::from_stream(source)
        } else {
            Self::from_array(source)
        }
    }

    fn from_stream(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = source.call_method0("__arrow_c_stream__")?;
        let stream = pointer::<FFI_ArrowArrayStream>(&capsule, c"arrow_array_stream")?;
        // SAFETY: a live capsule of this name holds an `ArrowArrayStream`. `from_raw` moves it out
        // and leaves a released one, which the capsule's destructor then ignores.
        let mut stream = unsafe { FFI_ArrowArrayStream::from_raw(stream.as_ptr()) };
        let (Some(_), Some(get_schema), Some(get_next)) =
            (stream.release(), stream.get_schema(), stream.get_next())
        else {
            return Err(read_before());
        };
        let mut schema = FFI_ArrowSchema::empty();
        // SAFETY: the callback is this stream's, which is not released, and `schema` is writable.
        let code = unsafe { get_schema(&raw mut stream, &raw mut schema) };
        check(code, &mut stream)?;
        let (mut table, mut rows) = (Self::empty(&schema)?, 0);
        loop {
            source.py().check_signals()?;
            let mut array = FFI_ArrowArray::empty();
            // SAFETY: as for the schema; and no earlier call has failed.
            let code = unsafe { get_next(&raw mut stream, &raw mut array) };
            check(code, &mut stream)?;
            if array.is_released() {
                return Ok(table);
            }
            // SAFETY: a stream's arrays have its schema.
            rows = unsafe { table.push(array, rows) }?;
        }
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
            return Err(read_before());
        }
        let mut table = Self::empty(schema)?;
        // SAFETY: the array is not released, and the interface promises that the schema is its own.
        unsafe { table.push(array, 0) }?;
        Ok(table)
    }

    fn empty(schema: &FFI_ArrowSchema) -> PyResult<Self> {
        if is_deeper(schema, MAX_NESTING) {
            return Err(unreadable(format!("its types nest more than {MAX_NESTING} deep")));
        }
        match DataType::try_from(schema).map_err(unreadable)? {
            DataType::Struct(fields) => {
                Ok(Self { schema: Arc::new(Schema::new(fields)), batches: Vec::new() })
            }
            other => Err(unreadable(format!("it holds {other}; pass a table or a record batch"))),
        }
    }

    /// Checks and adds a batch that starts at `first_row`. Returns the row after its last.
    ///
    /// # Safety
    /// `array` is not released, and is a struct of this table's fields.
    unsafe fn push(&mut self, array: FFI_ArrowArray, first_row: usize) -> PyResult<usize> {
        // Writers disagree on whether an empty array has one offset or none, so none is read.
        if array.is_empty() {
            return Ok(first_row);
        }
        let (fields, rows) = (self.schema.fields(), array.len());
        // SAFETY: the caller vouches for the type.
        let data = unsafe { from_ffi_and_data_type(array, DataType::Struct(fields.clone())) };
        let data = data.map_err(unreadable)?;
        for (field, column) in fields.iter().zip(data.child_data()) {
            column.validate_full().map_err(|error| {
                let problem = format!(
                    "the Arrow data is corrupt in row {first_row} or a later one ({error}); \
                     build it again"
                );
                Failure::from(Error::column(field.name(), problem))
            })?;
        }
        data.validate().map_err(unreadable)?;
        if let Some(at) = data.nulls().and_then(|nulls| nulls.iter().position(|is_valid| !is_valid))
        {
            let (row, problem) = (first_row.saturating_add(at), "null as a whole".into());
            return Err(Failure::from(Error::Row { row, problem }).into());
        }
        let columns = StructArray::from(data).into_parts().1;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options);
        self.batches.push(batch.map_err(unreadable)?);
        first_row.checked_add(rows).ok_or_else(|| unreadable("it has too many rows to count"))
    }
}

fn is_deeper(schema: &FFI_ArrowSchema, limit: usize) -> bool {
    let mut children = schema.children().chain(schema.dictionary());
    children.any(|child| limit == 0 || is_deeper(child, limit - 1))
}

/// Turns the result of a stream's callback into the producer's own message.
fn check(code: c_int, stream: &mut FFI_ArrowArrayStream) -> PyResult<()> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the last call failed, so the stream may be asked why. Its answer is null, or a
    // string that lives until the next call.
    let message = stream.get_last_error().and_then(|get_last_error| unsafe {
        let message = NonNull::new(get_last_error(stream).cast_mut())?;
        Some(CStr::from_ptr(message.as_ptr()).to_string_lossy().into_owned())
    });
    Err(unreadable(message.unwrap_or_else(|| format!("error {code}"))))
}

fn pointer<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> PyResult<NonNull<T>> {
    Ok(capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?.cast())
}

fn read_before() -> PyErr {
    PyValueError::new_err("the Arrow data was read before; export it again")
}

fn unreadable(problem: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("the Arrow data can't be read as a table: {problem}"))
}
