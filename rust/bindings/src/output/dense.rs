//! Writes a column's cells into one array, each element once.

use std::sync::Arc;

use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::placement::Placement;
use fastcollate_core::shape::check_size;
use fastcollate_core::treatment::item_shape;
use fastcollate_core::typing::{Dtypes, Typing};
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;

use super::Output;
use crate::error::Result;
use crate::input::cells::Cells;
use crate::input::copy::{Fault, Leniency};

/// A column whose size has been checked, and for which nothing is allocated yet.
pub struct Dense<'py> {
    pub cells: Cells<'py>,
    pub placement: Arc<Placement>,
    typing: Typing,
    dims: Vec<usize>,
    item_size: usize,
    pad: Option<Scalar>,
}

impl<'py> Dense<'py> {
    /// `pad` may be `None` if the pieces fill their lines.
    pub fn new(
        cells: Cells<'py>,
        typing: Typing,
        placement: Arc<Placement>,
        pad: Option<Scalar>,
    ) -> Result<Self> {
        let item = item_shape(&cells.name, &cells.shapes)?;
        let dims: Vec<_> = placement.dims().into_iter().chain(item.dims()).collect();
        check_size(&cells.name, &dims)?;
        Ok(Self { cells, placement, typing, dims, item_size: item.dims().product(), pad })
    }

    /// Whole cells, one after another. All must have one shape; `advice` says what to do if not.
    pub fn stacked(cells: Cells<'py>, typing: Typing, advice: &str) -> Result<Self> {
        let (rows, shape) = (cells.shapes.len(), cells.shapes.first().copied().unwrap_or_default());
        if let Some(row) = cells.shapes.iter().position(|other| *other != shape) {
            let problem = format!("{}, but row 0 has {shape}; {advice}", cells.shapes[row]);
            return Err(Error::cell(row, &cells.name, problem).into());
        }
        let dims: Vec<_> = [rows].into_iter().chain(shape.dims()).collect();
        check_size(&cells.name, &dims)?;
        let items = if shape.depth() == 0 { 1 } else { shape.length() };
        let placement = Arc::new(Placement::stacked(&cells.name, rows, items)?);
        let item_size = shape.item().dims().product();
        Ok(Self { cells, placement, typing, dims, item_size, pad: None })
    }

    /// Splits the first dimension into groups of `size`.
    pub fn group_rows(&mut self, size: usize) {
        self.dims[0] /= size;
        self.dims.insert(1, size);
        if self.dims.len() == 2 {
            self.dims.push(1);
        }
    }

    /// Drops the first dimension of a column that has one row.
    pub fn ungroup(&mut self) {
        self.dims.remove(0);
    }

    pub fn finish(&self, py: Python<'py>, dtypes: Dtypes) -> Result<Bound<'py, PyAny>> {
        self.write(dtypes)?.finish(py)
    }

    /// Guesses the dtype from the first number of each cell, and starts again with a wider one if
    /// a later number needs it. Clean columns, which are nearly all, are thus read only once.
    pub fn write(&self, dtypes: Dtypes) -> Result<Output> {
        let name = &self.cells.name;
        let mut dtype = dtypes.choose(self.typing, &self.cells.leaves);
        loop {
            let mut output = Output::new(name, dtype, &self.dims)?;
            let (row, value) = match with_element!(dtype, T => self.copy::<T>(output.values())) {
                Ok(()) => return Ok(output),
                Err((row, Fault::Misfit(value))) => (row, value),
                Err((row, fault)) => return Err(fault.at(row.unwrap_or(0), name)),
            };
            dtype = dtypes
                .widen(self.typing, dtype, value)
                .ok_or_else(|| misfit(row, name, value, dtype))?;
        }
    }

    fn copy<T: Element>(&self, out: &mut [T]) -> std::result::Result<(), (Option<usize>, Fault)> {
        let pad = match self.pad {
            Some(pad) => T::from_scalar(pad).ok_or((None, Fault::Misfit(pad)))?,
            None => T::zeroed(),
        };
        let leniency = Leniency { coerces: self.typing.coerces(), none: self.cells.none };
        self.placement.write_runs(out, self.item_size, pad, |piece, next, slots| {
            if let Some(next) = next {
                self.cells.prefetch(next.row);
            }
            let copied = self.cells.copy(piece.row, piece.take.clone(), slots, leniency);
            copied.map_err(|fault| (Some(piece.row), fault))
        })
    }
}

#[cold]
pub fn misfit(row: Option<usize>, column: &str, value: Scalar, dtype: DType) -> Error {
    let is_fraction = value.kind() == Kind::Float && dtype.kind() != Kind::Float;
    let problem = if is_fraction { "is not a whole number that fits" } else { "does not fit" };
    match row {
        Some(row) => Error::cell(row, column, format!("{value} {problem} {dtype}")),
        None => Error::column(column, format!("the pad value {value} {problem} {dtype}")),
    }
}
