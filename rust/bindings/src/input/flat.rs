//! Reads rows that are slices of one flat NumPy array.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_buffer::Buffer;
use fastcollate_core::element::{DType, Element};
use fastcollate_core::error::try_vec;
use fastcollate_core::{Error, flat, with_element};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyUntypedArray};
use pyo3::prelude::*;

use super::array;
use super::arrow::{ArrowNumbers, Level};
use super::value::scalar;
use crate::error::Result;

/// The array's memory as an Arrow buffer, which holds a reference to the array.
fn buffer_of(values: &Bound<'_, PyUntypedArray>) -> Result<(Buffer, DType)> {
    let unfit = || Error::Batch("the tokens are not aligned numbers in one piece".into());
    // SAFETY: no Python code runs in this function.
    let memory = unsafe { array::memory(values) }.ok_or_else(unfit)?;
    let owner = Arc::new(AssertUnwindSafe(values.clone().unbind()));
    let start = NonNull::from(memory.bytes).cast();
    // SAFETY: `TokenRows` passes a view of its own making. NumPy can't resize a view, and refuses
    // to resize an array that has one, so the memory lasts as long as `owner`.
    let buffer = unsafe { Buffer::from_custom_allocation(start, memory.bytes.len(), owner) };
    Ok((buffer, memory.dtype))
}

fn token<T: Element>(eos: &Bound<'_, PyAny>) -> Result<T> {
    let misfit = || Error::Batch(format!("eos_id is {eos}, which {} can't hold", T::DTYPE)).into();
    T::from_scalar(scalar("eos_id", eos)?).ok_or_else(misfit)
}

/// The position after each `eos` in `values`, counting from `first`.
#[pyfunction]
pub fn document_ends<'py>(
    values: &Bound<'py, PyUntypedArray>,
    eos: &Bound<'py, PyAny>,
    first: i64,
) -> Result<Bound<'py, PyArray1<i64>>> {
    let ((buffer, dtype), mut ends) = (buffer_of(values)?, Vec::new());
    with_element!(dtype, T => {
        flat::document_ends(bytemuck::cast_slice(&buffer), token::<T>(eos)?, first, &mut ends)?;
    });
    Ok(ends.into_pyarray(values.py()))
}

#[derive(FromPyObject)]
pub enum Bounds<'py> {
    /// That of every row.
    Length(usize),
    Offsets(PyReadonlyArray1<'py, i64>),
}

impl Bounds<'_> {
    fn of(&self, row: i64) -> Option<Range<usize>> {
        let row = usize::try_from(row).ok()?;
        match self {
            Self::Length(length) => {
                Some(row.checked_mul(*length)?..(row + 1).checked_mul(*length)?)
            }
            Self::Offsets(offsets) => {
                let &[start, end] = offsets.as_slice().ok()?.get(row..)?.first_chunk()?;
                Some(start.try_into().ok()?..end.try_into().ok()?)
            }
        }
    }
}

/// A table of the rows with these `numbers`. With an `eos`, a second column has the lengths of each
/// row's documents.
#[pyfunction]
pub fn slices(
    values: &Bound<'_, PyUntypedArray>,
    bounds: Bounds<'_>,
    numbers: PyReadonlyArray1<'_, i64>,
    eos: Option<&Bound<'_, PyAny>>,
) -> Result<ArrowNumbers> {
    let (buffer, dtype) = buffer_of(values)?;
    let (numbers, count) = (numbers.as_slice()?, buffer.len() / dtype.size());
    let mut ranges = try_vec(numbers.len())?;
    for (row, &number) in numbers.iter().enumerate() {
        match bounds.of(number) {
            Some(range) if range.start <= range.end && range.end <= count => ranges.push(range),
            _ => return Err(Error::Row { row, problem: "its offsets have changed".into() }.into()),
        }
    }
    let rows = ranges.len();
    let lengths = eos.map(|eos| {
        with_element!(dtype, T => {
            documents(bytemuck::cast_slice(&buffer), &ranges, token::<T>(eos)?)
        })
    });
    let lengths = lengths.transpose()?;
    let columns = [Level::slices(buffer, dtype, ranges)].into_iter().chain(lengths);
    ArrowNumbers::of_columns(columns.collect(), rows)
}

fn documents<T: Copy + PartialEq>(tokens: &[T], rows: &[Range<usize>], eos: T) -> Result<Level> {
    let (mut lengths, mut ranges) = (Vec::new(), try_vec(rows.len())?);
    for row in rows {
        let first = lengths.len();
        flat::document_lengths(&tokens[row.clone()], eos, &mut lengths)?;
        ranges.push(first..lengths.len());
    }
    Ok(Level::slices(Buffer::from_vec(lengths), DType::I64, ranges))
}
