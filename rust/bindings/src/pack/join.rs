//! Joins parts of several Arrow arrays into one.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_data::transform::MutableArrayData;
use arrow_schema::{ArrowError, DataType};
use fastcollate_core::error::try_collect;

use super::arrow_buffers::filled;
use super::chunk::Values;
use crate::input::prefetch;

const LINE: usize = 64;
/// How far fetching runs ahead of copying, in bytes.
const FETCHED_AHEAD: usize = 4096;

/// Some neighbouring values of one array.
pub type Part<'a> = (&'a Values, Range<usize>);

/// All the `parts` lie within valid arrays of `data_type`.
pub fn join(data_type: &DataType, parts: &[Part]) -> Result<ArrayData, ArrowError> {
    if parts.is_empty() {
        return Ok(ArrayData::new_empty(data_type));
    }
    let length = parts.iter().map(|(_, range)| range.len()).sum();
    match data_type.primitive_width() {
        Some(width) if parts.iter().all(|(source, _)| source.numbers.is_some()) => {
            let values = join_numbers(parts, length, width)
                .map_err(|error| ArrowError::MemoryError(error.to_string()))?;
            ArrayData::builder(data_type.clone()).len(length).add_buffer(values).build()
        }
        // Arrow panics where a buffer of strings or of lists' items can't grow.
        _ => catch_unwind(AssertUnwindSafe(|| join_any(parts, length))).unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().cloned().unwrap_or_default();
            Err(if message.contains("alloc") {
                ArrowError::MemoryError(message)
            } else {
                ArrowError::ComputeError(message)
            })
        }),
    }
}

/// The case of nearly every token. The parts lie far apart, and none of them is in the cache.
fn join_numbers(parts: &[Part], length: usize, width: usize) -> fastcollate_core::Result<Buffer> {
    let parts = try_collect(parts.iter().map(|(source, range)| {
        &source.numbers.as_deref().unwrap_or_default()[range.start * width..range.end * width]
    }))?;
    filled(length.saturating_mul(width), |joined: &mut [u8]| {
        let (mut unfetched, mut fetched, mut copied) = (parts.iter(), 0, 0);
        for part in &parts {
            let end = copied + part.len();
            while fetched < end + FETCHED_AHEAD
                && let Some(next) = unfetched.next()
            {
                // In a longer part, the CPU sees the pattern.
                for at in (0..next.len().min(FETCHED_AHEAD) + LINE - 1).step_by(LINE) {
                    prefetch::line(next.as_ptr().wrapping_add(at));
                }
                fetched += next.len();
            }
            joined[copied..end].copy_from_slice(part);
            copied = end;
        }
    })
}

fn join_any(parts: &[Part], length: usize) -> Result<ArrayData, ArrowError> {
    // Only the arrays in use become sources, so a call's cost doesn't grow with the dataset.
    let mut sources = Vec::new();
    let mut numbers = HashMap::new();
    let runs = || parts.chunk_by(|a, b| std::ptr::eq(a.0, b.0));
    for run in runs() {
        numbers.entry(std::ptr::from_ref(run[0].0)).or_insert_with(|| {
            sources.push(&run[0].0.data);
            sources.len() - 1
        });
    }
    let mut joined = MutableArrayData::try_new(sources, false, length)?;
    for run in runs() {
        let source = numbers[&std::ptr::from_ref(run[0].0)];
        for (_, range) in run {
            joined.try_extend(source, range.start, range.end)?;
        }
    }
    Ok(joined.freeze())
}
