//! Writes a column's cells into one array, each element once.

use std::ops::Range;
use std::rc::Rc;

use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::error::try_collect;
use fastcollate_core::layout::{Piece, item_shape};
use fastcollate_core::shape::check_size;
use fastcollate_core::simd::fill;
use fastcollate_core::typing::{Dtypes, Typing};
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;

use super::Output;
use crate::error::Result;
use crate::input::cells::Cells;
use crate::input::copy::{Fault, Leniency};

/// The items `take` of a row's cell, which go to item `at` of the whole output.
#[derive(Clone)]
pub struct Segment {
    pub row: usize,
    pub take: Range<usize>,
    pub at: usize,
}

impl Segment {
    /// One segment for each row of a padded batch.
    pub fn of_pieces(
        pieces: impl ExactSizeIterator<Item = Piece>,
        width: usize,
    ) -> Result<Rc<Vec<Self>>> {
        let place = |(row, piece): (usize, Piece)| Self {
            row,
            take: piece.take,
            // A width that overflows here is refused before any segment is used.
            at: row.wrapping_mul(width).wrapping_add(piece.at),
        };
        Ok(Rc::new(try_collect(pieces.enumerate().map(place))?))
    }
}

/// A column whose size has been checked, and for which nothing is allocated yet.
pub struct Dense<'py> {
    pub cells: Cells<'py>,
    typing: Typing,
    /// In order and apart. What lies between them is padding.
    segments: Rc<Vec<Segment>>,
    dims: Vec<usize>,
    item_size: usize,
    pad: Option<Scalar>,
}

impl<'py> Dense<'py> {
    /// Items laid out over the dimensions `outer`. `pad` may be `None` if the segments fill them.
    pub fn new(
        cells: Cells<'py>,
        typing: Typing,
        segments: Rc<Vec<Segment>>,
        outer: &[usize],
        pad: Option<Scalar>,
    ) -> Result<Self> {
        let item = item_shape(&cells.name, &cells.shapes)?;
        let dims: Vec<_> = outer.iter().copied().chain(item.dims()).collect();
        check_size(&cells.name, &dims)?;
        Ok(Self { cells, typing, segments, dims, item_size: item.dims().product(), pad })
    }

    /// Whole cells, one after another. All must have one shape; `advice` says what to do if not.
    pub fn stacked(cells: Cells<'py>, typing: Typing, advice: &str) -> Result<Self> {
        let rows = 0..cells.shapes.len();
        Self::stacked_rows(cells, typing, rows, advice)
    }

    pub fn stacked_rows(
        cells: Cells<'py>,
        typing: Typing,
        rows: impl ExactSizeIterator<Item = usize>,
        advice: &str,
    ) -> Result<Self> {
        let shape = cells.shapes.first().copied().unwrap_or_default();
        if let Some(row) = cells.shapes.iter().position(|other| *other != shape) {
            let problem = format!("{}, but row 0 has {shape}; {advice}", cells.shapes[row]);
            return Err(Error::cell(row, &cells.name, problem).into());
        }
        let dims: Vec<_> = [rows.len()].into_iter().chain(shape.dims()).collect();
        check_size(&cells.name, &dims)?;
        let items = if shape.depth() == 0 { 1 } else { shape.length() };
        let place = |(nth, row)| Segment { row, take: 0..items, at: nth * items };
        let segments = Rc::new(try_collect(rows.enumerate().map(place))?);
        let item_size = shape.item().dims().product();
        Ok(Self { cells, typing, segments, dims, item_size, pad: None })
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
        let mut written = 0;
        for (nth, Segment { row, take, at }) in self.segments.iter().enumerate() {
            if let Some(next) = self.segments.get(nth + 1) {
                self.cells.prefetch(next.row);
            }
            let (start, end) = (at * self.item_size, (at + take.len()) * self.item_size);
            fill(&mut out[written..start], pad);
            let copied = self.cells.copy(*row, take.clone(), &mut out[start..end], leniency);
            copied.map_err(|fault| (Some(*row), fault))?;
            written = end;
        }
        fill(&mut out[written..], pad);
        Ok(())
    }
}

#[cold]
fn misfit(row: Option<usize>, column: &str, value: Scalar, dtype: DType) -> Error {
    let is_fraction = value.kind() == Kind::Float && dtype.kind() != Kind::Float;
    let problem = if is_fraction { "is not a whole number that fits" } else { "does not fit" };
    match row {
        Some(row) => Error::cell(row, column, format!("{value} {problem} {dtype}")),
        None => Error::column(column, format!("the pad value {value} {problem} {dtype}")),
    }
}
