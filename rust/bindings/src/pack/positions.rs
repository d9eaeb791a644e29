//! Makes the `position_ids` of packs.

use std::sync::Arc;

use arrow_array::{Array, Int32Array};
use arrow_schema::{DataType, Field};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::buffer::output_buffer;
use super::export::ArrowArray;
use super::plan::to_python;

/// Each token's place in its piece, for pieces of these lengths end to end.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn pack_positions(lengths: PyReadonlyArray1<u32>) -> PyResult<ArrowArray> {
    let lengths = lengths.as_slice()?;
    let tokens = lengths.iter().map(|&length| length as usize).sum();
    let mut positions = output_buffer(tokens).map_err(to_python)?;
    for &length in lengths {
        positions.extend(0..i32::try_from(length)?);
    }
    let field = Arc::new(Field::new_list_field(DataType::Int32, true));
    Ok(ArrowArray { field, data: Int32Array::from(positions).into_data() })
}
