//! The columns that tell a model where one document ends and the next begins.

use fastcollate_core::element::{DType, Scalar};
use fastcollate_core::flatten::{block_mask, positions, row_numbers, segment_ids};
use fastcollate_core::shape::{MAX_ELEMENTS, check_size};
use fastcollate_core::simd::fill;
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::joined::{Joined, fit};
use super::rules::ATTENTION;
use crate::error::Result;
use crate::output::Output;

impl Joined {
    /// The longest document or stretch of padding.
    fn longest(&self) -> usize {
        self.offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }

    /// Counts from `first` in each document, and in each line's padding.
    pub fn position_ids(&self, first: i64) -> Result<Output> {
        let long = self.dtypes.long;
        let end = i64::try_from(self.longest()).ok().and_then(|n| first.checked_add(n));
        if !end.is_some_and(|end| [first, end].iter().all(|&n| long.holds(Scalar::Int(n)))) {
            let problem = format!("positions from {first} do not fit {long}");
            return Err(Error::column("position_ids", problem).into());
        }
        let mut output = self.output("position_ids", long)?;
        with_element!(long, T => positions::<T>(output.values(), &self.offsets, first));
        Ok(output)
    }

    pub fn seq_idx(&self) -> Result<Output> {
        let mut output = self.output("seq_idx", DType::I32)?;
        row_numbers(output.values(), &self.offsets);
        Ok(output)
    }

    pub fn segment_ids(&self) -> Result<Output> {
        let mut output = self.output("segment_ids", DType::I32)?;
        segment_ids(output.values(), &self.offsets, self.width, &self.ends);
        Ok(output)
    }

    /// 1 for tokens and 0 for padding, which keeps nothing apart.
    pub fn padding_mask(&self) -> Result<Output> {
        let mut output = self.output(ATTENTION, self.dtypes.long)?;
        with_element!(self.dtypes.long, T => {
            let (one, zero) = (fit(ATTENTION, Scalar::Int(1))?, fit(ATTENTION, Scalar::Int(0))?);
            for (line, &end) in output.values::<T>().chunks_exact_mut(self.width).zip(&self.ends) {
                fill(&mut line[..end], one);
                fill(&mut line[end..], zero);
            }
        });
        Ok(output)
    }

    pub fn block_mask_shape(&self) -> Result<[usize; 4]> {
        let dims = [self.ends.len(), 1, self.width, self.width];
        let problem = |_| {
            format!(
                "a block mask of shape {dims:?} has more than {MAX_ELEMENTS} elements, which is \
                 the limit; use fewer rows, or a smaller capacity"
            )
        };
        check_size(ATTENTION, &dims).map_err(|error| Error::column(ATTENTION, problem(error)))?;
        Ok(dims)
    }

    pub fn block_mask(&self, is_causal: bool) -> Result<Output> {
        let mut output = Output::new(ATTENTION, DType::F32, &self.block_mask_shape()?)?;
        block_mask(output.values(), &self.offsets, self.width, is_causal);
        Ok(output)
    }

    /// Flash attention's arguments. Empty documents round the count of offsets up to `multiple`.
    pub fn add_flash_arguments(&self, columns: &Bound<'_, PyDict>, multiple: usize) -> Result<()> {
        let py = columns.py();
        let (offsets, last) = (&self.offsets, self.offsets.len() - 1);
        for key in [intern!(py, "cu_seq_lens_q"), intern!(py, "cu_seq_lens_k")] {
            let count = offsets.len().next_multiple_of(multiple);
            let mut output = Output::new("cu_seq_lens", DType::I32, &[count])?;
            for (at, slot) in output.values().iter_mut().enumerate() {
                // The size is within the limit on a column, which is int32's.
                *slot = i32::try_from(offsets[at.min(last)]).unwrap_or(i32::MAX);
            }
            columns.set_item(key, output.finish(py)?)?;
        }
        let longest = self.longest();
        columns.set_item(intern!(py, "max_length_q"), longest)?;
        Ok(columns.set_item(intern!(py, "max_length_k"), longest)?)
    }
}
