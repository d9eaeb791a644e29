//! Columns as compact bytes, for the pipe from a DataLoader's worker.
//!
//! Masks need one byte for each value and ids two or four, so most of an int64 batch is zeros.

use fastcollate_core::convert::{convert, narrowest};
use fastcollate_core::element::DType;
use fastcollate_core::{Error, with_element};
use numpy::{PyArrayDescr, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::Result;
use crate::input::array::{dtype_of, with_bytes};
use crate::output::{Buffer, Output};

const CODES: [DType; 7] =
    [DType::I64, DType::U8, DType::U16, DType::U32, DType::I8, DType::I16, DType::I32];

fn damaged() -> Error {
    Error::Batch("the bytes of a column do not match its dtype and shape".into())
}

/// An array's values as bytes, and a code for the type that they are stored in: 0 for its own.
#[pyfunction]
pub fn shrink<'py>(array: &Bound<'py, PyUntypedArray>) -> Result<(Bound<'py, PyBytes>, usize)> {
    let dtype = dtype_of(&array.dtype()).ok_or_else(damaged)?;
    let narrow = |bytes: &[u8]| {
        let longs: &[i64] = if dtype == DType::I64 { bytemuck::cast_slice(bytes) } else { &[] };
        let stored = if longs.is_empty() { DType::I64 } else { narrowest(longs) };
        let code = CODES.iter().position(|&known| known == stored).unwrap_or(0);
        let mut buffer =
            Buffer::new(if code == 0 { bytes.len() } else { longs.len() * stored.size() })?;
        if code == 0 {
            buffer.values().copy_from_slice(bytes);
        } else {
            with_element!(stored, T => convert::<_, T>(longs, buffer.values()))
                .map_err(|_| damaged())?;
        }
        Ok::<_, Error>((buffer, code))
    };
    // SAFETY: narrowing runs no Python code.
    let (mut buffer, code) = unsafe { with_bytes(array, dtype, narrow) }??;
    let bytes = buffer.values::<u8>();
    let copy = |out: &mut [u8]| {
        out.copy_from_slice(bytes);
        Ok(())
    };
    Ok((PyBytes::new_with(array.py(), bytes.len(), copy)?, code))
}

/// The aligned array that [`shrink`] was given.
#[pyfunction]
pub fn unshrink<'py>(
    py: Python<'py>,
    bytes: &[u8],
    code: usize,
    dtype: &Bound<'py, PyAny>,
    shape: Vec<usize>,
) -> Result<Bound<'py, PyAny>> {
    let dtype = dtype_of(&PyArrayDescr::new(py, dtype)?).ok_or_else(damaged)?;
    let stored = if code == 0 { dtype } else { *CODES.get(code).ok_or_else(damaged)? };
    let mut output = Output::new("batch", dtype, &shape)?;
    let widens_ids = code == 0 || dtype == DType::I64;
    if !widens_ids || output.values::<u8>().len() / dtype.size() * stored.size() != bytes.len() {
        return Err(damaged().into());
    }
    if code == 0 {
        output.values().copy_from_slice(bytes);
    } else {
        with_element!(stored, S => {
            let source: &[S] = bytemuck::try_cast_slice(bytes).map_err(|_| damaged())?;
            convert::<S, i64>(source, output.values()).map_err(|_| damaged())?;
        });
    }
    output.finish(py)
}
