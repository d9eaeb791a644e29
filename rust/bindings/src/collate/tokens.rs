//! The ids of a batch, which every other column is measured against.

use std::ops::Range;

use fastcollate_core::Error;
use fastcollate_core::error::try_collect;
use fastcollate_core::layout::{first_unaligned, item_shape};

use crate::error::Result;
use crate::input::cells::Cells;

pub struct Tokens {
    pub name: String,
    pub lengths: Vec<usize>,
    /// The rows whose ids came as (1, n), as from `tokenizer(text, return_tensors="pt")`.
    pub is_wrapped: Vec<bool>,
    /// Whether an id is one number, and not a sequence itself.
    pub is_flat: bool,
}

impl Tokens {
    pub fn new(ids: &mut Cells<'_>) -> Result<Self> {
        let is_wrapped = try_collect(ids.shapes.iter().map(|s| s.depth() == 2 && s.length() == 1))?;
        ids.squeeze(|row, _| is_wrapped[row])?;
        let is_flat = item_shape(&ids.name, &ids.shapes)?.depth() == 0;
        Ok(Self {
            name: ids.name.clone(),
            lengths: try_collect(ids.lengths())?,
            is_wrapped,
            is_flat,
        })
    }

    /// Drops the first axis of cells of shape (1, n, ...), where the ids had it too, or anywhere
    /// in a column that is known to be per token.
    pub fn unwrap(&self, cells: &mut Cells<'_>, is_known: bool) -> Result<()> {
        cells.squeeze(|row, shape| {
            let fits = shape.depth() > 1 && shape.dim(1) == self.lengths[row];
            fits && (self.is_wrapped[row] || is_known && shape.depth() == 2 && self.is_flat)
        })
    }

    pub fn aligns(&self, cells: &Cells<'_>) -> bool {
        first_unaligned(&cells.shapes, &self.lengths).is_none()
    }

    /// Refuses a column that does not have one item for each token.
    pub fn require_aligned(&self, cells: &Cells<'_>) -> Result<()> {
        first_unaligned(&cells.shapes, &self.lengths)
            .map_or(Ok(()), |row| Err(self.unaligned(cells, row).into()))
    }

    pub fn unaligned(&self, cells: &Cells<'_>, row: usize) -> Error {
        let or =
            if cells.name.starts_with("label") { ", or use DataCollatorForSeq2Seq" } else { "" };
        let (found, length, ids) = (cells.shapes[row], self.lengths[row], &self.name);
        Error::cell(row, &cells.name, format!("{found} for {length} {ids}; align them{or}"))
    }

    /// The positions that each row's labels are for: all of them or, in a row that came padded,
    /// its real tokens. Otherwise the first row whose labels are for neither.
    pub fn labelled(
        &self,
        labels: &Cells<'_>,
        attention: Option<&Cells<'_>>,
    ) -> Result<std::result::Result<Vec<Range<usize>>, usize>> {
        let mut parts = try_collect(self.lengths.iter().map(|&length| 0..length))?;
        let mut scratch = Vec::new();
        for (row, (part, shape)) in parts.iter_mut().zip(&labels.shapes).enumerate() {
            if shape.depth() > 0 && shape.length() == part.len() {
                continue;
            }
            let Some(attention) = attention.filter(|_| shape.depth() > 0) else {
                return Ok(Err(row));
            };
            let (real, count) = attention.real_extent(row, &mut scratch)?;
            if count != real.len() || count != shape.length() {
                return Ok(Err(row));
            }
            *part = real;
        }
        Ok(Ok(parts))
    }
}
