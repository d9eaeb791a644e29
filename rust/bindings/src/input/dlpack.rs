//! Reads torch's tensors through DLPack's C exchange API, many times faster than `.numpy()`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use fastcollate_core::element::DType;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::value::tensor_type;

/// `DLTensor`, with its device and dtype spelled out.
#[repr(C)]
struct Description {
    data: *const u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

const CPU: i32 = 1;

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`, as of major version 1.
#[repr(C)]
struct Api {
    major: u32,
    minor: u32,
    previous: *const c_void,
    for_managed_tensors: [*const c_void; 3],
    describe: Option<Describe>,
}

#[derive(Clone, Copy)]
pub struct Tensors<'py> {
    class: &'py Bound<'py, PyType>,
    describe: Describe,
}

impl<'py> Tensors<'py> {
    /// A reader, if `object` is a `torch.Tensor` and this torch has the API. A subclass's values
    /// need not be those in its memory.
    pub fn like(object: &Bound<'py, PyAny>) -> Option<Self> {
        let class =
            tensor_type(object.py()).ok()?.filter(|class| object.is_exact_instance(class))?;
        let capsule = class.getattr(intern!(object.py(), "__dlpack_c_exchange_api__")).ok()?;
        let api = capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api"));
        let api = api.ok()?.cast::<Api>().as_ptr();
        // SAFETY: a capsule of this name holds a table that lasts as long as the process. Every
        // version starts with its number, and the rest is read only from the one that `Api` is.
        let describe = unsafe { if (*api).major == 1 { (*api).describe } else { None } }?;
        Some(Self { class, describe })
    }

    /// The memory and dtype of a contiguous CPU tensor of integers with `ndim` dimensions, 0 or 1,
    /// for use before any Python code runs.
    ///
    /// Floats are left to `.numpy()`, since DLPack can't say that their negation is still to be
    /// done, as after `.conj().imag`. No public function gives such integers.
    #[inline]
    pub fn integers<'a>(self, cell: &'a Bound<'_, PyAny>, ndim: i32) -> Option<(&'a [u8], DType)> {
        if cell.get_type_ptr() != self.class.as_type_ptr() {
            return None;
        }
        let mut found = MaybeUninit::uninit();
        // SAFETY: the object has the type that the API came from. On success the call has filled
        // `found`, whose shape and any strides have `ndim` items, and the checks leave `length`
        // aligned elements at `data`. The tensor keeps them until it is given other memory, which
        // this thread doesn't do, and which in another would be a race with torch's own reads too.
        unsafe {
            if (self.describe)(cell.as_ptr(), found.as_mut_ptr()) != 0 {
                // Such as a sparse tensor. The general reader takes it, or words the error.
                ffi::PyErr_Clear();
                return None;
            }
            let found = found.assume_init();
            if found.device_type != CPU || found.ndim != ndim || found.data.is_null() {
                return None;
            }
            let dtype = dtype_of(&found)?;
            let length = if ndim == 0 { 1 } else { usize::try_from(*found.shape).ok()? };
            let data = found.data.wrapping_add(usize::try_from(found.byte_offset).ok()?);
            let is_dense = length < 2 || found.strides.is_null() || *found.strides == 1;
            (is_dense && data.addr().is_multiple_of(dtype.size()))
                .then(|| (std::slice::from_raw_parts(data, length * dtype.size()), dtype))
        }
    }
}

fn dtype_of(tensor: &Description) -> Option<DType> {
    const SIGNED: u8 = 0;
    const UNSIGNED: u8 = 1;
    Some(match (tensor.code, tensor.bits, tensor.lanes) {
        (SIGNED, 8, 1) => DType::I8,
        (SIGNED, 16, 1) => DType::I16,
        (SIGNED, 32, 1) => DType::I32,
        (SIGNED, 64, 1) => DType::I64,
        (UNSIGNED, 8, 1) => DType::U8,
        (UNSIGNED, 16, 1) => DType::U16,
        (UNSIGNED, 32, 1) => DType::U32,
        (UNSIGNED, 64, 1) => DType::U64,
        _ => return None,
    })
}
