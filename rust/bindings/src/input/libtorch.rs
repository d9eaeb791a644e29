//! Finds a tensor's memory through torch's stable C interface (`aoti_torch/c/shim.h`).
//!
//! That is 30 times faster than `.numpy()`, and 4 times faster than DLPack's C exchange API. DLPack
//! also can't say that a tensor's negation is still to be done, or that its storage was freed.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use fastcollate_core::element::DType;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::imported::TENSOR;
use super::memory::Memory;

/// The address of an `at::Tensor`, whose only field points to the tensor's implementation.
type Handle = *const usize;
/// Writes a property and returns 0, or fails.
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

/// `bool at::native::is_neg(const at::Tensor&)`. The C interface has it only from torch 2.16.
const IS_NEG: &str = if cfg!(windows) {
    "?is_neg@native@at@@YA_NAEBVTensor@2@@Z"
} else {
    "_ZN2at6native6is_negERKNS_6TensorE"
};

const DTYPES: [(&str, DType); 12] = [
    ("int64", DType::I64),
    ("int32", DType::I32),
    ("float32", DType::F32),
    ("bool", DType::Bool),
    ("int16", DType::I16),
    ("int8", DType::I8),
    ("uint8", DType::U8),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
    ("float16", DType::F16),
    ("float64", DType::F64),
];

static LOADED: PyOnceLock<Option<Libtorch>> = PyOnceLock::new();

pub struct Libtorch {
    /// Where the `at::Tensor` is in a `torch.Tensor`, in bytes.
    handle_at: usize,
    device_type: Getter<i32>,
    layout: Getter<i32>,
    dtype: Getter<i32>,
    ndim: Getter<i64>,
    sizes: Getter<*const usize>,
    strides: Getter<*const usize>,
    storage_offset: Getter<i64>,
    storage_bytes: Getter<i64>,
    data: Getter<*const u8>,
    is_neg: unsafe extern "C" fn(Handle) -> bool,
    cpu: i32,
    strided: i32,
    dtypes: Vec<(i32, DType)>,
}

impl Libtorch {
    /// The reader, if `object` is a `torch.Tensor` and this torch has the interface.
    pub fn of<'py>(object: &Bound<'py, PyAny>) -> Option<&'py Self> {
        let py = object.py();
        if !(TENSOR.includes(object) && TENSOR.is_class_of(object)) {
            return None;
        }
        if LOADED.get(py).is_none() {
            // Losing a race to set it stores the same functions.
            let _ = LOADED.set(py, Self::load(object).ok().flatten());
        }
        Self::loaded(py)
    }

    /// The reader, if [`Self::of`] has found one. It runs no Python code.
    #[inline(always)]
    pub fn loaded(py: Python<'_>) -> Option<&'static Self> {
        LOADED.get(py)?.as_ref()
    }

    #[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
    fn load(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        use std::mem::transmute;
        let py = tensor.py();
        let ctypes = py.import("ctypes")?;
        // Except on Windows, a look-up also searches the libraries that the one opened depends on.
        let path = if cfg!(windows) {
            "torch_cpu.dll".into_pyobject(py)?.into_any()
        } else {
            py.import("torch._C")?.getattr("__file__")?
        };
        let (library, pointer) =
            (ctypes.call_method1("CDLL", (path,))?, ctypes.getattr("c_void_p")?);
        let find = |name: &str| -> PyResult<*const c_void> {
            let function = ctypes.call_method1("cast", (library.get_item(name)?, &pointer))?;
            Ok(std::ptr::with_exposed_provenance(function.getattr("value")?.extract()?))
        };
        let getter = |name: &str| find(&format!("aoti_torch_get_{name}"));
        let constant =
            |name: &str| library.get_item(format!("aoti_torch_{name}"))?.call0()?.extract();
        let code = |&(name, dtype)| Some((constant(&format!("dtype_{name}")).ok()?, dtype));

        // It is the first field after the header or, in older versions, the second.
        let implementation: usize = tensor.getattr("_cdata")?.extract()?;
        let size: usize = tensor.get_type().getattr("__basicsize__")?.extract()?;
        let mut fields = (size_of::<PyObject>()..size).step_by(size_of::<usize>()).take(2);
        // SAFETY: each word lies within the object, which is zeroed when it is allocated.
        let found = fields.find(|&at| unsafe { *handle(tensor, at) } == implementation);
        let Some(handle_at) = found.filter(|_| cfg!(target_pointer_width = "64")) else {
            return Ok(None);
        };
        // SAFETY: these are the functions' types in torch's headers, with `usize` for sizes and
        // strides, which are never negative. ctypes never unloads a library.
        unsafe {
            Ok(Some(Self {
                handle_at,
                device_type: transmute(getter("device_type")?),
                layout: transmute(getter("layout")?),
                dtype: transmute(getter("dtype")?),
                ndim: transmute(getter("dim")?),
                sizes: transmute(getter("sizes")?),
                strides: transmute(getter("strides")?),
                storage_offset: transmute(getter("storage_offset")?),
                storage_bytes: transmute(getter("storage_size")?),
                data: transmute(getter("data_ptr")?),
                is_neg: transmute(find(IS_NEG)?),
                cpu: constant("device_type_cpu")?,
                strided: constant("layout_strided")?,
                dtypes: DTYPES.iter().filter_map(code).collect(),
            }))
        }
    }

    /// The memory of a contiguous CPU tensor that is not empty, if it holds the tensor's values.
    /// A subclass's values need not be those in its memory, so it gives `None`.
    ///
    /// # Safety
    /// See [`Memory`].
    #[inline]
    pub unsafe fn memory<'a>(&self, tensor: &'a Bound<'_, PyAny>) -> Option<Memory<'a>> {
        if !TENSOR.is_class_of(tensor) {
            return None;
        }
        let handle = handle(tensor, self.handle_at);
        // SAFETY: the object has the class in which the handle was found, and no call runs Python
        // code. Sizes and strides have `ndim` items. The last checks leave `bytes` at `data`,
        // aligned and within a storage that exists.
        unsafe {
            if *handle == 0
                || get(self.device_type, handle)? != self.cpu
                || get(self.layout, handle)? != self.strided
                || (self.is_neg)(handle)
            {
                return None;
            }
            let code = get(self.dtype, handle)?;
            let dtype = self.dtypes.iter().find(|known| known.0 == code)?.1;
            let count = |getter| usize::try_from(get::<i64>(getter, handle)?).ok();
            let (dims, strides): (&[usize], &[usize]) = match count(self.ndim)? {
                0 => (&[], &[]),
                ndim => (
                    slice::from_raw_parts(get(self.sizes, handle)?, ndim),
                    slice::from_raw_parts(get(self.strides, handle)?, ndim),
                ),
            };
            let bytes = contiguous_length(dims, strides)?.checked_mul(dtype.size())?;
            let skipped = count(self.storage_offset)?.checked_mul(dtype.size())?;
            if bytes == 0 || skipped.checked_add(bytes)? > count(self.storage_bytes)? {
                return None;
            }
            // Zero tensors and functionalized ones have a storage with a size, at address 0.
            let data = get(self.data, handle)?;
            (data.addr() > skipped && data.addr() & (dtype.size() - 1) == 0).then(|| Memory {
                bytes: slice::from_raw_parts(data, bytes),
                dtype,
                dims,
            })
        }
    }
}

#[inline(always)]
fn handle(tensor: &Bound<'_, PyAny>, at: usize) -> Handle {
    tensor.as_ptr().wrapping_byte_add(at).cast()
}

/// # Safety
/// `handle` is that of a live tensor.
#[inline(always)]
unsafe fn get<T>(getter: Getter<T>, handle: Handle) -> Option<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: a getter catches torch's exceptions, and has written the value if it returns 0.
    unsafe { (getter(handle, value.as_mut_ptr()) == 0).then(|| value.assume_init()) }
}

/// The count of elements, if they are in C order with no gaps.
#[inline(always)]
fn contiguous_length(dims: &[usize], strides: &[usize]) -> Option<usize> {
    dims.iter().zip(strides).try_rfold(1_usize, |length, (&dim, &stride)| {
        length.checked_mul(dim).filter(|_| stride == length || dim == 1)
    })
}
