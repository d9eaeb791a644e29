//! Reads torch's tensors: in place where their memory holds their values, and else through NumPy.

use fastcollate_core::element::DType;
use fastcollate_core::typing::Leaf;
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;

use super::copy::Fault;
use super::imported::TENSOR;
use super::libtorch::Libtorch;
use super::memory::Memory;
use super::missing::unmasked_tensor;
use super::prefetch;
use super::value::Value;

/// A tensor of at least one dimension, whose memory could be read when it was found.
#[derive(Clone)]
pub struct Tensor<'py> {
    object: Bound<'py, PyAny>,
    pub dtype: DType,
    /// How many of its first axes, each of size 1, are left out.
    squeezed: u8,
    /// Where its numbers were. It is only for prefetching, since they may have moved.
    address: *const u8,
}

impl<'py> Tensor<'py> {
    #[inline(always)]
    pub fn new(object: &Bound<'py, PyAny>, dtype: DType, address: *const u8) -> Self {
        Self { object: object.clone(), dtype, squeezed: 0, address }
    }

    /// The value of any instance of `torch.Tensor`.
    pub fn value(object: &Bound<'py, PyAny>) -> Result<Value<'py>, Fault> {
        if let Some(value) = Libtorch::of(object).and_then(|_| Self::in_place(object, 0)) {
            return Ok(value);
        }
        let array = to_array(object).map_err(|fault| as_bad_data(object.py(), fault))?;
        Value::of_array(&array, Leaf::Tensor)
    }

    fn in_place(object: &Bound<'py, PyAny>, squeezed: u8) -> Option<Value<'py>> {
        // SAFETY: no Python code runs in this function.
        let memory = unsafe { squeezed_memory(object, squeezed) }?;
        let (dtype, address) = (memory.dtype, memory.bytes.as_ptr());
        Some(match memory.number() {
            Some(number) => Value::Number(number, Leaf::Tensor(dtype)),
            None => Value::Tensor(Self { squeezed, ..Self::new(object, dtype, address) }),
        })
    }

    /// `None` if the tensor has changed, so that it can no longer be read in place.
    ///
    /// # Safety
    /// See [`Memory`].
    #[inline(always)]
    pub unsafe fn memory(&self) -> Option<Memory<'_>> {
        // SAFETY: the caller runs no Python code.
        unsafe { squeezed_memory(&self.object, self.squeezed) }
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        Libtorch::loaded(self.object.py()).inspect(|torch| torch.prefetch(&self.object));
        prefetch::start_of(self.address);
    }

    pub fn length(&self) -> Option<usize> {
        // SAFETY: only a size is copied out.
        unsafe { self.memory() }?.dims.first().copied()
    }

    pub fn item(&self, at: usize) -> Result<Value<'py>, Fault> {
        let deeper = self.squeezed.checked_add(1).filter(|_| at == 0);
        match deeper.and_then(|squeezed| Self::in_place(&self.object, squeezed)) {
            Some(only) => Ok(only),
            None => Self::value(&self.to_python()?.get_item(at)?),
        }
    }

    pub fn to_python(&self) -> PyResult<Bound<'py, PyAny>> {
        (0..self.squeezed).try_fold(self.object.clone(), |tensor, _| tensor.get_item(0))
    }
}

/// # Safety
/// See [`Memory`].
#[inline(always)]
unsafe fn squeezed_memory<'a>(object: &'a Bound<'_, PyAny>, squeezed: u8) -> Option<Memory<'a>> {
    // SAFETY: the caller runs no Python code.
    let memory = unsafe { Libtorch::loaded(object.py())?.memory(object) }?;
    let (outer, dims) = memory.dims.split_at_checked(squeezed.into())?;
    outer.iter().all(|&dim| dim == 1).then_some(Memory { dims, ..memory })
}

/// The tensor without any mask, once it is known that torch can read it.
pub fn checked<'py>(tensor: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, Fault> {
    let tensor = unmasked_tensor(tensor)?;
    // A tensor that has no strides or no storage, such as a sparse one, is left to torch.
    if attempt(&tensor, outruns_storage)? == Some(true) {
        return Err(Fault::bad("a tensor whose storage was freed; clone it before that happens"));
    }
    // A zero tensor's clone has memory.
    Ok(if attempt(&tensor, lacks_memory)? == Some(true) {
        tensor.call_method0("clone")?
    } else {
        tensor
    })
}

/// Whether its storage is at address 0, as for zero tensors and functionalized ones. `.numpy()`
/// then crashes, or gives other memory.
fn lacks_memory(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = tensor.py();
    let number = |name| tensor.call_method0(name)?.extract::<usize>();
    let skipped = || {
        let size = number(intern!(py, "element_size"))?;
        number(intern!(py, "storage_offset")).map(|offset| offset.saturating_mul(size))
    };
    // A fake tensor says that it is on the CPU, and warns if it is asked for its address.
    let is_fake = || {
        let device = tensor.call_method0(intern!(py, "untyped_storage"))?.getattr("device")?;
        device.getattr("type")?.eq("meta")
    };
    Ok(tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        && number(intern!(py, "numel"))? > 0
        && (!TENSOR.is_class_of(tensor) && is_fake()?
            || number(intern!(py, "data_ptr"))? <= skipped()?))
}

/// torch itself does not check this, and would read past the storage's end.
fn outruns_storage(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = tensor.py();
    let call = |name| tensor.call_method0(name);
    let stored = call(intern!(py, "untyped_storage"))?.call_method0(intern!(py, "nbytes"))?;
    let size: u128 = call(intern!(py, "element_size"))?.extract()?;
    let first: u128 = call(intern!(py, "storage_offset"))?.extract()?;
    let strides: Vec<u128> = call(intern!(py, "stride"))?.extract()?;
    let dims: Vec<u128> = call(intern!(py, "size"))?.extract()?;
    let reach =
        |last: u128, (dim, stride): (&u128, u128)| last.checked_add(dim.checked_sub(1)? * stride);
    let last = dims.iter().zip(strides).try_fold(first, reach);
    let stored: u128 = stored.extract()?;
    Ok(last.is_some_and(|last| last >= stored / size))
}

/// Whether NumPy has the tensor's dtype, and it is on the CPU and needs no gradient.
pub fn suits_numpy(tensor: &Bound<'_, PyAny>) -> Result<bool, Fault> {
    if Libtorch::of(tensor).and_then(|_| Tensor::in_place(tensor, 0)).is_some() {
        return Ok(!tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()?);
    }
    Ok(view(&checked(tensor)?)?.is_some())
}

fn view<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyUntypedArray>>> {
    attempt(tensor, |tensor| Ok(tensor.call_method0(intern!(tensor.py(), "numpy"))?.cast_into()?))
}

/// `None` if torch refuses. Ctrl-C, which may strike in a subclass's methods, is no refusal.
fn attempt<'py, T>(
    tensor: &Bound<'py, PyAny>,
    call: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Option<T>> {
    match call(tensor) {
        Err(error) if error.is_instance_of::<PyException>(tensor.py()) => Ok(None),
        result => result.map(Some),
    }
}

/// A view, or else a copy on the CPU; float32 holds every real value of the types that NumPy lacks.
fn to_array<'py>(tensor: &Bound<'py, PyAny>) -> Result<Bound<'py, PyUntypedArray>, Fault> {
    let tensor = checked(tensor)?;
    if attempt(&tensor, lacks_memory)? == Some(true) {
        return Err(Fault::bad("a tensor with no memory of its own, such as a functionalized one"));
    }
    if let Some(view) = view(&tensor)? {
        return Ok(view);
    }
    let is_dense = tensor.getattr("layout")?.is(tensor.py().import("torch")?.getattr("strided")?);
    let steps = ["detach", "cpu", if is_dense { "resolve_neg" } else { "to_dense" }];
    let on_host = steps.iter().try_fold(tensor, |tensor, step| tensor.call_method0(step))?;
    if let Some(view) = view(&on_host)? {
        return Ok(view);
    }
    // Complex numbers stay complex, and are then treated as any other complex array is.
    let widen = if on_host.call_method0("is_complex")?.is_truthy()? { "cfloat" } else { "float" };
    let steps = [widen, "resolve_conj", "numpy"];
    let widened = steps.iter().try_fold(on_host, |tensor, step| tensor.call_method0(step))?;
    Ok(widened.cast_into().map_err(PyErr::from)?)
}

/// torch raises a `RuntimeError` for a meta tensor, a nested one and the like, which names no row.
fn as_bad_data(py: Python<'_>, fault: Fault) -> Fault {
    match fault {
        Fault::Python(error) if error.is_instance_of::<PyRuntimeError>(py) => {
            let reason = error.value(py).to_string();
            let reason = reason.lines().next().unwrap_or_default();
            Fault::Bad(format!("a tensor whose values torch can't give ({reason})"))
        }
        other => other,
    }
}
