//! Finds a tensor's memory through torch's stable C interface (`aoti_torch/c/shim.h`).
//!
//! That is 30 times faster than `.numpy()`, and 4 times faster than DLPack's C exchange API. DLPack
//! also can't say that a tensor's negation is still to be done, or that its storage was freed.
//!
//! The interface can't tell a plain tensor from a nested, batched or negated one: it gives the wrong
//! memory, or fails and in older versions prints why. So it is asked only about tensors whose
//! dispatch keys are those of a plain one. The place of those keys, and of the handle, is found on
//! first use by comparing with what torch reports. If anything is missing, NumPy reads the tensors.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use fastcollate_core::element::DType;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::imported::TENSOR;
use super::memory::Memory;
use super::prefetch;

/// The address of an `at::Tensor`, whose only field points to the tensor's implementation.
type Handle = *const usize;
/// Writes a property and returns 0, or fails.
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

/// Where to look for a `TensorImpl`'s last field, its dispatch keys, in bytes. They are at 176 in
/// torch 2.7, and at 168 in 2.16.
const KEYS_WITHIN: Range<usize> = 144..192;
/// The dispatch keys of a plain CPU tensor. One that was made in inference mode has the first two.
const PLAIN_KEYS: [&str; 4] = ["CPU", "AutocastCPU", "ADInplaceOrView", "AutogradCPU"];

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
    /// Where the dispatch keys are in a `TensorImpl`, in bytes.
    keys_at: usize,
    plain_keys: [u64; 2],
    dtype: Getter<i32>,
    ndim: Getter<i64>,
    sizes: Getter<*const usize>,
    strides: Getter<*const usize>,
    storage_offset: Getter<i64>,
    storage_bytes: Getter<i64>,
    data: Getter<*const u8>,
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
            match Self::load(object) {
                // Ctrl-C says nothing about this torch. Python raises it again at its next chance.
                Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => {
                    // SAFETY: it only sets a flag, and may be called at any time.
                    unsafe { pyo3::ffi::PyErr_SetInterrupt() };
                }
                // Losing a race to set it stores the same functions.
                found => drop(LOADED.set(py, found.ok().flatten())),
            }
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
        let getter = |name: &str| -> PyResult<*const c_void> {
            let function = library.get_item(format!("aoti_torch_get_{name}"))?;
            let function = ctypes.call_method1("cast", (function, &pointer))?;
            Ok(std::ptr::with_exposed_provenance(function.getattr("value")?.extract()?))
        };
        let constant =
            |name: &str| library.get_item(format!("aoti_torch_{name}"))?.call0()?.extract();
        let code = |&(name, dtype)| Some((constant(&format!("dtype_{name}")).ok()?, dtype));

        let Some((handle_at, keys_at)) = find_fields(tensor)? else { return Ok(None) };
        // SAFETY: these are the functions' types in torch's headers, with `usize` for sizes and
        // strides, which are never negative. ctypes never unloads a library.
        unsafe {
            Ok(Some(Self {
                handle_at,
                keys_at,
                plain_keys: [key_set(py, &PLAIN_KEYS)?, key_set(py, &PLAIN_KEYS[..2])?],
                dtype: transmute(getter("dtype")?),
                ndim: transmute(getter("dim")?),
                sizes: transmute(getter("sizes")?),
                strides: transmute(getter("strides")?),
                storage_offset: transmute(getter("storage_offset")?),
                storage_bytes: transmute(getter("storage_size")?),
                data: transmute(getter("data_ptr")?),
                dtypes: DTYPES.iter().filter_map(code).collect(),
            }))
        }
    }

    /// Fetches what [`Self::memory`] reads first. Any other object is left alone.
    #[inline(always)]
    pub fn prefetch(&self, tensor: &Bound<'_, PyAny>) {
        if TENSOR.is_class_of(tensor) {
            // SAFETY: the object has the class in which the handle was found.
            let implementation = unsafe { *handle(tensor, self.handle_at) };
            for at in [0, 64, 128, self.keys_at] {
                prefetch::line(std::ptr::without_provenance::<u8>(implementation.wrapping_add(at)));
            }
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
        // SAFETY: the object has the class in which the handle was found, and every implementation
        // is a `TensorImpl`. With plain keys, no call runs Python code. Sizes and strides have
        // `ndim` items. The last checks leave `bytes` at `data`, aligned and within its storage.
        unsafe {
            let implementation = std::ptr::with_exposed_provenance::<u64>(*handle);
            if implementation.is_null()
                || !self.plain_keys.contains(&*implementation.byte_add(self.keys_at))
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
            // A storage that was made from a null pointer has a size all the same.
            let data = get(self.data, handle)?;
            (data.addr() > skipped && data.addr() & (dtype.size() - 1) == 0).then(|| Memory {
                bytes: slice::from_raw_parts(data, bytes),
                dtype,
                dims,
            })
        }
    }
}

/// Where a tensor has its handle, and where its implementation has its dispatch keys.
fn find_fields(tensor: &Bound<'_, PyAny>) -> PyResult<Option<(usize, usize)>> {
    const WORD: usize = size_of::<u64>();
    let py = tensor.py();
    let word = py.import("ctypes")?.getattr("c_uint64")?;
    // Each search ends at the field that it is for, and so within the object that has the field.
    let find = |value: usize, object: usize, places: Range<usize>| -> PyResult<_> {
        for at in places.step_by(WORD) {
            if word.call_method1("from_address", (object + at,))?.getattr("value")?.eq(value)? {
                return Ok(Some(at));
            }
        }
        Ok(None)
    };
    if size_of::<usize>() != WORD {
        return Ok(None);
    }
    let implementation = tensor.getattr("_cdata")?.extract()?;
    let keys = py.import("torch._C")?.call_method1("_dispatch_keys", (tensor,))?;
    let keys = keys.call_method0("raw_repr")?.extract()?;
    // The handle is the first field after the header or, in older versions, the second.
    let fields = size_of::<PyObject>()..size_of::<PyObject>() + 2 * WORD;
    match find(implementation, tensor.as_ptr().expose_provenance(), fields)? {
        Some(handle_at) => Ok(Some(handle_at).zip(find(keys, implementation, KEYS_WITHIN)?)),
        None => Ok(None),
    }
}

/// The bits of the set of these dispatch keys.
fn key_set(py: Python<'_>, names: &[&str]) -> PyResult<u64> {
    let torch = py.import("torch._C")?;
    names.iter().try_fold(0, |bits, name| {
        let key = torch.getattr("DispatchKey")?.getattr(name)?;
        let set = torch.call_method1("DispatchKeySet", (key,))?;
        Ok(bits | set.call_method0("raw_repr")?.extract::<u64>()?)
    })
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
