//! The shape of a cell, and the limits on a column's size.

use std::fmt;

use crate::{Error, Result};

/// The most elements in one column. Flash attention's offsets are int32.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;
pub const MAX_DEPTH: usize = 8;

/// Stored inline, since there is one for every cell. Unused dimensions are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    depth: u8,
    dims: [u32; MAX_DEPTH],
}

impl Shape {
    /// One dimension; `None` past the limit.
    #[inline]
    pub fn flat(length: usize) -> Option<Self> {
        let length = u32::try_from(length).ok().filter(|_| length <= MAX_ELEMENTS)?;
        Some(Self { depth: 1, dims: [length, 0, 0, 0, 0, 0, 0, 0] })
    }

    /// Adds an innermost dimension, or says which limit that would pass.
    #[inline]
    pub fn push(&mut self, dim: usize) -> std::result::Result<(), String> {
        let Some(slot) = self.dims.get_mut(usize::from(self.depth)) else {
            return Err(format!("nested more than {MAX_DEPTH} deep, which is the limit"));
        };
        *slot = u32::try_from(dim).ok().filter(|_| dim <= MAX_ELEMENTS).ok_or_else(too_large)?;
        self.depth += 1;
        Ok(())
    }

    #[inline]
    pub fn depth(&self) -> usize {
        self.depth.into()
    }

    /// The size of dimension `axis`; 0 past the last.
    #[inline]
    pub fn dim(&self, axis: usize) -> usize {
        self.dims[axis] as usize
    }

    /// The outermost dimension; 0 for a number.
    #[inline]
    pub fn length(&self) -> usize {
        self.dim(0)
    }

    #[inline]
    pub fn dims(&self) -> impl Iterator<Item = usize> + '_ {
        self.dims[..self.depth()].iter().map(|&dim| dim as usize)
    }

    /// The shape of one item.
    #[must_use]
    #[inline]
    pub fn item(&self) -> Self {
        let mut dims = [0; MAX_DEPTH];
        dims[..MAX_DEPTH - 1].copy_from_slice(&self.dims[1..]);
        Self { depth: self.depth.saturating_sub(1), dims }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.depth {
            0 => write!(f, "a single value"),
            1 => write!(f, "{} values", self.length()),
            _ => {
                let dims: Vec<_> = self.dims().map(|dim| dim.to_string()).collect();
                write!(f, "shape ({})", dims.join(", "))
            }
        }
    }
}

fn too_large() -> String {
    format!("more than {MAX_ELEMENTS} elements, which is the limit; use fewer or shorter rows")
}

/// Refuses a column of these dimensions if it is past the limit.
///
/// A dimension of 0 counts as 1, since walking a billion empty lists takes as long as full ones.
pub fn check_size(column: &str, dims: &[usize]) -> Result<()> {
    let elements = dims.iter().fold(1_usize, |product, &dim| product.saturating_mul(dim.max(1)));
    if elements > MAX_ELEMENTS {
        return Err(Error::column(column, format!("shape {dims:?} has {}", too_large())));
    }
    Ok(())
}
