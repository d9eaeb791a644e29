//! The numbers of an array or a tensor, where they lie.

use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::with_element;

/// Aligned numbers in C order and in this CPU's byte order.
///
/// Python code can free them while their owner lives (`resize`, `set_`), so each function that
/// returns a `Memory` is unsafe: no Python code may run until the last use of it. Another thread's
/// writes can change the numbers, as they would for NumPy, but none is ever used as an address.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    pub bytes: &'a [u8],
    pub dtype: DType,
    pub dims: &'a [usize],
}

impl Memory<'_> {
    /// The count of numbers, if there is one dimension.
    #[inline(always)]
    pub fn flat_length(self) -> Option<usize> {
        match *self.dims {
            [length] => Some(length),
            _ => None,
        }
    }

    /// The number, if there is no dimension.
    #[inline]
    pub fn number(self) -> Option<Scalar> {
        self.dims.is_empty().then(|| read_number(self.bytes, self.dtype))
    }
}

/// `bytes` are those of one number.
#[inline]
pub fn read_number(bytes: &[u8], dtype: DType) -> Scalar {
    with_element!(dtype, T => bytemuck::pod_read_unaligned::<T>(bytes).to_scalar())
}
