//! Joins parts of several Arrow arrays into one.

use std::ops::Range;

use arrow_buffer::{ArrowNativeType, Buffer};
use arrow_data::ArrayData;
use arrow_data::transform::MutableArrayData;
use arrow_schema::{ArrowError, DataType};

use super::buffer::output_buffer;

/// The number of a source, and a range of values within it.
pub type Part = (usize, Range<usize>);

/// All the `sources` are valid arrays of `data_type`.
pub fn join(
    data_type: &DataType,
    sources: &[&ArrayData],
    parts: &[Part],
) -> Result<ArrayData, ArrowError> {
    if sources.is_empty() {
        return Ok(ArrayData::new_empty(data_type));
    }
    let length = parts.iter().map(|(_, values)| values.len()).sum();
    let has_nulls = sources.iter().any(|source| source.null_count() > 0);
    let values = match data_type.primitive_width().filter(|_| !has_nulls) {
        Some(1) => join_numbers::<u8>(sources, parts, length)?,
        Some(2) => join_numbers::<u16>(sources, parts, length)?,
        Some(4) => join_numbers::<u32>(sources, parts, length)?,
        Some(8) => join_numbers::<u64>(sources, parts, length)?,
        _ => return join_any(sources, parts, length),
    };
    ArrayData::builder(data_type.clone()).len(length).add_buffer(values).build()
}

/// The case of nearly every token. It differs from [`join_any`] in where the memory comes from.
fn join_numbers<T: ArrowNativeType>(
    sources: &[&ArrayData],
    parts: &[Part],
    length: usize,
) -> Result<Buffer, ArrowError> {
    let sources: Vec<&[T]> = sources.iter().map(|source| source.buffer(0)).collect();
    let mut joined =
        output_buffer(length).map_err(|error| ArrowError::MemoryError(error.to_string()))?;
    for (source, values) in parts {
        joined.extend_from_slice(&sources[*source][values.clone()]);
    }
    Ok(Buffer::from_vec(joined))
}

fn join_any(
    sources: &[&ArrayData],
    parts: &[Part],
    length: usize,
) -> Result<ArrayData, ArrowError> {
    let mut joined = MutableArrayData::try_new(sources.to_vec(), false, length)?;
    for (source, values) in parts {
        joined.try_extend(*source, values.start, values.end)?;
    }
    Ok(joined.freeze())
}
