//! Reads a column whose cells are all flat runs of integers, in one sort of container.
//!
//! No Python code runs while a cell's memory is in use. Nothing here says what is wrong: any other
//! cell gives `None`.

use fastcollate_core::convert::convert;
use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::error::try_vec;
use fastcollate_core::layout::Piece;
use fastcollate_core::simd::fill;
use fastcollate_core::with_element;
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use super::array::{dtype_of, from_scalar, plain_bytes};
use super::dlpack::Tensors;
use super::{prefetch, pylist};

#[derive(Clone, Copy)]
pub enum Container<'py> {
    /// Or tuples.
    Lists,
    Arrays,
    Tensors(Tensors<'py>),
}

impl<'py> Container<'py> {
    pub fn of(cell: &Bound<'py, PyAny>) -> Option<Self> {
        if pylist::length_if_ints(cell).is_some() {
            Some(Self::Lists)
        } else if cell.is_instance_of::<PyUntypedArray>() {
            Some(Self::Arrays)
        } else {
            Tensors::like(cell).map(Self::Tensors)
        }
    }

    #[inline(always)]
    pub fn length(self, cell: &Bound<'_, PyAny>) -> Option<usize> {
        match self {
            Self::Lists => pylist::length_if_ints(cell),
            _ => self.memory(cell).map(|(bytes, dtype)| bytes.len() >> dtype.size().ilog2()),
        }
    }

    /// For use before any Python code runs.
    #[inline(always)]
    fn memory<'a>(self, cell: &'a Bound<'_, PyAny>) -> Option<(&'a [u8], DType)> {
        if let Self::Tensors(tensors) = self {
            return tensors.integers(cell, 1);
        }
        let array = cell.cast::<PyUntypedArray>().ok().filter(|array| array.ndim() == 1)?;
        let dtype = dtype_of(&array.dtype()).filter(|dtype| dtype.kind() == Kind::Int)?;
        Some((plain_bytes(array, dtype)?, dtype))
    }

    /// One integer: an `int`, or what `datasets` makes of one beside these containers.
    pub fn number<T: Element>(self, cell: &Bound<'_, PyAny>) -> Option<T> {
        if let Ok(integer) = cell.cast_exact::<PyInt>() {
            return T::from_scalar(Scalar::Int(integer.extract().ok()?));
        }
        let scalar;
        let bytes = match self {
            Self::Lists => return None,
            Self::Arrays => {
                scalar = from_scalar(cell).ok()??;
                plain_bytes(&scalar, DType::I64)?
            }
            Self::Tensors(tensors) => tensors.integers(cell, 0).filter(|t| t.1 == DType::I64)?.0,
        };
        T::from_scalar(Scalar::Int(bytemuck::pod_read_unaligned(bytes)))
    }

    /// Writes a line of `out` for each cell, which must be as long as its piece.
    pub fn pad<T: Element>(
        self,
        cells: &[Bound<'_, PyAny>],
        pieces: &[Piece],
        pad: T,
        out: &mut [T],
    ) -> Option<()> {
        if let Self::Lists = self {
            return pad_lines(pieces, pad, out, |row, slots| {
                cells.get(row + 1).into_iter().for_each(pylist::prefetch);
                pylist::read_run(&cells[row], slots.len(), 0, slots) == slots.len()
            });
        }
        // In a loop of its own, the CPU waits for many arrays' headers at once.
        let mut sources = try_vec(cells.len()).ok()?;
        for cell in cells {
            sources.push(self.memory(cell)?);
        }
        pad_lines(pieces, pad, out, |row, slots| {
            sources.get(row + 1).into_iter().for_each(|next| prefetch::start_of(next.0));
            let (bytes, dtype) = sources[row];
            with_element!(dtype, S => {
                let source: &[S] = bytemuck::cast_slice(bytes);
                source.len() == slots.len() && convert(source, slots).is_ok()
            })
        })
    }
}

/// Pads each line of `out` round its piece, which `copy` fills from the row of that number.
#[inline(always)]
fn pad_lines<T: Element>(
    pieces: &[Piece],
    pad: T,
    out: &mut [T],
    copy: impl Fn(usize, &mut [T]) -> bool,
) -> Option<()> {
    let width = out.len() / pieces.len();
    for (row, (line, piece)) in out.chunks_exact_mut(width).zip(pieces).enumerate() {
        fill(&mut line[..piece.at], pad);
        copy(row, &mut line[piece.at..piece.end()]).then_some(())?;
        fill(&mut line[piece.end()..], pad);
    }
    Some(())
}
