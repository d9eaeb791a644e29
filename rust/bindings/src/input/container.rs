//! Reads a column whose cells are all flat runs of integers, in one sort of container.
//!
//! No Python code runs while a cell's memory is in use. Nothing here says what is wrong: any other
//! cell gives `None`.

use fastcollate_core::convert::convert;
use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::error::try_vec;
use fastcollate_core::placement::Placement;
use fastcollate_core::with_element;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use super::libtorch::Libtorch;
use super::memory::{Memory, read_number};
use super::{array, prefetch, pylist};

#[derive(Clone, Copy)]
pub enum Container<'py> {
    /// Or tuples.
    Lists,
    Arrays,
    Tensors(&'py Libtorch),
}

impl<'py> Container<'py> {
    pub fn of(cell: &Bound<'py, PyAny>) -> Option<Self> {
        if pylist::length_if_ints(cell).is_some() {
            Some(Self::Lists)
        } else if array::is_plain(cell) {
            Some(Self::Arrays)
        } else {
            Libtorch::of(cell).map(Self::Tensors)
        }
    }

    #[inline(always)]
    pub fn length(self, cell: &Bound<'_, PyAny>) -> Option<usize> {
        match self {
            Self::Lists => pylist::length_if_ints(cell),
            // SAFETY: only a length is copied out.
            _ => unsafe { self.memory(cell) }
                .map(|(bytes, dtype)| bytes.len() >> dtype.size().ilog2()),
        }
    }

    /// The bytes of a flat array or tensor of integers.
    ///
    /// # Safety
    /// See [`Memory`].
    #[inline(always)]
    unsafe fn memory<'a>(self, cell: &'a Bound<'_, PyAny>) -> Option<(&'a [u8], DType)> {
        // SAFETY: the caller runs no Python code.
        let Memory { bytes, dtype, dims } = unsafe {
            match self {
                Self::Tensors(torch) => torch.memory(cell),
                _ => array::memory(array::as_plain(cell)?),
            }
        }?;
        (dims.len() == 1 && dtype.kind() == Kind::Int).then_some((bytes, dtype))
    }

    /// One integer: an `int`, or what `datasets` makes of one beside these containers.
    pub fn number<T: Element>(self, cell: &Bound<'_, PyAny>) -> Option<T> {
        if let Ok(integer) = cell.cast_exact::<PyInt>() {
            return T::from_scalar(Scalar::Int(integer.extract().ok()?));
        }
        let scalar;
        // SAFETY: no Python code runs after the memory is found.
        let memory = unsafe {
            match self {
                Self::Lists => return None,
                Self::Arrays => {
                    scalar = array::from_scalar(cell).ok()??;
                    array::memory(&scalar)
                }
                Self::Tensors(torch) => torch.memory(cell),
            }
        };
        T::from_scalar(memory.filter(|memory| memory.dtype == DType::I64)?.number()?)
    }

    /// Whether every number equals `value`. Each cell must be as long as its row's one piece.
    pub fn is_constant(
        self,
        cells: &[Bound<'_, PyAny>],
        placement: &Placement,
        value: u8,
    ) -> Option<bool> {
        let mut all = true;
        for (row, (cell, piece)) in cells.iter().zip(placement.pieces()).enumerate() {
            let length = piece.take.len();
            if !all {
                (self.length(cell)? == length).then_some(())?;
            } else if let Self::Lists = self {
                cells.get(row + 1).into_iter().for_each(pylist::prefetch);
                all = pylist::is_constant(cell, length, value.into())?;
            } else {
                // SAFETY: no Python code runs while the bytes are compared.
                let (bytes, dtype) = unsafe { self.memory(cell) }?;
                let size = dtype.size();
                (bytes.len() == length * size).then_some(())?;
                // Numbers are all alike if they equal themselves moved by one.
                all = read_number(&bytes[..size], dtype) == Scalar::Int(value.into())
                    && bytes[size..] == bytes[..bytes.len() - size];
            }
        }
        Some(all)
    }

    /// Writes the cells where `placement` has them. Each must be as long as its row's one piece.
    pub fn place<T: Element>(
        self,
        cells: &[Bound<'_, PyAny>],
        placement: &Placement,
        pad: T,
        out: &mut [T],
    ) -> Option<()> {
        if let Self::Lists = self {
            return pylist::place(cells, placement, pad, out);
        }
        let check = |is_copied: bool| is_copied.then_some(()).ok_or(());
        // In a loop of its own, the CPU waits for many arrays' headers at once.
        let mut sources = try_vec(cells.len()).ok()?;
        for cell in cells {
            // SAFETY: no Python code runs from here to the last copy.
            sources.push(unsafe { self.memory(cell) }?);
        }
        let copy = |row: usize, _: &_, slots: &mut [T]| {
            sources.get(row + 1).into_iter().for_each(|next| prefetch::start_of(next.0.as_ptr()));
            let (bytes, dtype) = sources[row];
            check(with_element!(dtype, S => {
                let source: &[S] = bytemuck::cast_slice(bytes);
                source.len() == slots.len() && convert(source, slots).is_ok()
            }))
        };
        placement.write(out, 1, pad, copy).ok()
    }
}
