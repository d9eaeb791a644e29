//! Makes the `position_ids` of packs.

use std::sync::Arc;

use arrow_array::{Array, Int32Array};
use arrow_schema::{DataType, Field};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::arrow_buffers::filled;
use super::export::ArrowArray;
use crate::error::Result;

/// Each token's place in its piece, for pieces of these lengths end to end.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn pack_positions(lengths: PyReadonlyArray1<u32>) -> Result<ArrowArray> {
    let lengths = lengths.as_slice()?;
    let tokens = lengths.iter().map(|&length| length as usize).sum();
    let positions = filled(tokens, |mut rest: &mut [i32]| {
        for &length in lengths {
            let piece = rest.split_off_mut(..length as usize).expect("the lengths were summed");
            for (slot, position) in piece.iter_mut().zip(0..i32::MAX) {
                *slot = position;
            }
        }
    })?;
    let field = Arc::new(Field::new_list_field(DataType::Int32, true));
    Ok(ArrowArray { field, data: Int32Array::new(positions.into(), None).into_data() })
}
