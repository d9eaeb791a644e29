//! Reads rows that are slices of a flat run of tokens, in one NumPy array or in several shards.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_buffer::{ArrowNativeType, Buffer};
use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::error::{try_push, try_vec};
use fastcollate_core::{Error, flat, with_element};
use numpy::{IntoPyArray, PyArray1, PyUntypedArray};
use pyo3::prelude::*;

use super::arrow::{ArrowNumbers, Level};
use super::value::scalar;
use super::{array, prefetch};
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

fn token<T: Element>(id: Scalar) -> Result<T> {
    let misfit = || Error::Batch(format!("{} can't hold the id {id}", T::DTYPE)).into();
    T::from_scalar(id).ok_or_else(misfit)
}

/// The position after each `eos` in `values`, counting from `first`.
#[pyfunction]
pub fn document_ends<'py>(
    values: &Bound<'py, PyUntypedArray>,
    eos: &Bound<'py, PyAny>,
    first: i64,
) -> Result<Bound<'py, PyArray1<i64>>> {
    let ((buffer, dtype), mut ends) = (buffer_of(values)?, Vec::new());
    let eos = scalar("eos_id", eos)?;
    with_element!(dtype, T => {
        flat::document_ends(bytemuck::cast_slice(&buffer), token::<T>(eos)?, first, &mut ends)?;
    });
    Ok(ends.into_pyarray(values.py()))
}

enum Bounds {
    /// That of every row.
    Length(usize),
    /// They are int64. The user may still change them, so each is checked when it is used.
    Offsets(Buffer),
}

impl Bounds {
    fn of(&self, row: i64) -> Option<Range<usize>> {
        let row = usize::try_from(row).ok()?;
        match self {
            Self::Length(length) => {
                Some(row.checked_mul(*length)?..(row + 1).checked_mul(*length)?)
            }
            Self::Offsets(offsets) => {
                let &[start, end] = offsets.typed_data::<i64>().get(row..)?.first_chunk()?;
                Some(start.try_into().ok()?..end.try_into().ok()?)
            }
        }
    }
}

/// Reads any rows of a `TokenRows` as a table.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct SliceReader {
    shards: Vec<Buffer>,
    /// The position of each shard's first token, and then the number of all tokens.
    starts: Vec<usize>,
    dtype: DType,
    bounds: Bounds,
    /// The id that ends each document or, with `is_bos`, begins it.
    marker: Option<Scalar>,
    is_bos: bool,
}

#[pymethods]
impl SliceReader {
    /// `bounds` is the rows' offsets, or the length of every row.
    #[new]
    fn new(
        arrays: Vec<Bound<'_, PyUntypedArray>>,
        bounds: &Bound<'_, PyAny>,
        marker: Option<&Bound<'_, PyAny>>,
        is_bos: bool,
    ) -> Result<Self> {
        let unfit = || Error::Batch("the shards need one dtype, and the offsets int64".into());
        let dtype = buffer_of(arrays.first().ok_or_else(unfit)?)?.1;
        let buffer_with = |array, wanted| match buffer_of(array)? {
            (buffer, dtype) if dtype == wanted => Result::Ok(buffer),
            _ => Err(unfit().into()),
        };
        let (mut shards, mut starts) = (try_vec(arrays.len())?, vec![0]);
        for (at, array) in arrays.iter().enumerate() {
            shards.push(buffer_with(array, dtype)?);
            let end = starts[at] + shards[at].len() / dtype.size();
            try_push(&mut starts, end)?;
        }
        let bounds = match bounds.cast::<PyUntypedArray>() {
            Ok(offsets) => Bounds::Offsets(buffer_with(offsets, DType::I64)?),
            Err(_) => Bounds::Length(bounds.extract()?),
        };
        let marker = marker.map(|id| scalar("eos_id", id)).transpose()?;
        Ok(Self { shards, starts, dtype, bounds, marker, is_bos })
    }

    /// A table of the rows with these `numbers`. With a marker, a second column has the lengths of
    /// each row's documents.
    fn table(&self, numbers: &Bound<'_, PyUntypedArray>) -> Result<ArrowNumbers> {
        let locate = |bytes: &[u8]| self.ranges(bytemuck::cast_slice(bytes));
        // SAFETY: `ranges` runs no Python code.
        let mut ranges = unsafe { array::with_bytes(numbers, DType::I64, locate) }??;
        let rows = ranges.len();
        let tokens = match (self.shards.as_slice(), self.dtype.size()) {
            ([only], _) => only.clone(),
            (_, 1) => self.gather::<u8>(&mut ranges)?,
            (_, 2) => self.gather::<u16>(&mut ranges)?,
            (_, 4) => self.gather::<u32>(&mut ranges)?,
            _ => self.gather::<u64>(&mut ranges)?,
        };
        let lengths = self.marker.map(|id| {
            with_element!(self.dtype, T => {
                self.documents(bytemuck::cast_slice(&tokens), &ranges, token::<T>(id)?)
            })
        });
        let lengths = lengths.transpose()?;
        let columns = [Level::slices(tokens, self.dtype, ranges)].into_iter().chain(lengths);
        ArrowNumbers::of_columns(columns.collect(), rows)
    }
}

impl SliceReader {
    /// Where each row lies among all the tokens.
    fn ranges(&self, numbers: &[i64]) -> Result<Vec<Range<usize>>> {
        let (count, mut ranges) = (self.starts[self.shards.len()], try_vec(numbers.len())?);
        for (row, &number) in numbers.iter().enumerate() {
            let range = self.bounds.of(number);
            let range = range.filter(|range| range.start <= range.end && range.end <= count);
            let changed = || Error::Row { row, problem: "its offsets have changed".into() };
            ranges.push(range.ok_or_else(changed)?);
        }
        Ok(ranges)
    }

    /// Copies the rows out of their shards, end to end, and changes `rows` to their new places.
    fn gather<T: ArrowNativeType>(&self, rows: &mut [Range<usize>]) -> Result<Buffer> {
        let (mut pieces, mut count) = (try_vec(rows.len())?, 0_usize);
        for row in rows {
            for (shard, range) in flat::shard_ranges(&self.starts, row.clone()) {
                let piece = &self.shards[shard].typed_data::<T>()[range];
                prefetch::line(piece.as_ptr());
                try_push(&mut pieces, piece)?;
            }
            *row = count..count.saturating_add(row.len());
            count = row.end;
        }
        let mut tokens: Vec<T> = try_vec(count)?;
        for piece in pieces {
            tokens.extend_from_slice(piece);
        }
        Ok(Buffer::from_vec(tokens))
    }

    fn documents<T: Element>(&self, tokens: &[T], rows: &[Range<usize>], id: T) -> Result<Level> {
        let (mut lengths, mut ranges) = (Vec::new(), try_vec(rows.len())?);
        for row in rows {
            let first = lengths.len();
            flat::document_lengths(&tokens[row.clone()], id, self.is_bos, &mut lengths)?;
            ranges.push(first..lengths.len());
        }
        Ok(Level::slices(Buffer::from_vec(lengths), DType::I64, ranges))
    }
}
