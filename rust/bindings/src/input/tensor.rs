//! Reads torch's tensors: in place where their memory holds their values, and else through NumPy.

use fastcollate_core::element::DType;
use fastcollate_core::typing::Leaf;
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use super::copy::Fault;
use super::libtorch::Libtorch;
use super::memory::Memory;
use super::missing::unmasked_tensor;
use super::value::Value;

/// A tensor of at least one dimension, whose memory could be read when it was found.
#[derive(Clone)]
pub struct Tensor<'py> {
    object: Bound<'py, PyAny>,
    pub dtype: DType,
    /// How many of its first axes, each of size 1, are left out.
    squeezed: u8,
    /// Where its numbers were. It is only for prefetching, since they may have moved.
    pub address: *const u8,
}

impl<'py> Tensor<'py> {
    #[inline(always)]
    pub fn new(object: &Bound<'py, PyAny>, dtype: DType, address: *const u8) -> Self {
        Self { object: object.clone(), dtype, squeezed: 0, address }
    }

    /// The value of any instance of `torch.Tensor`.
    pub fn value(object: &Bound<'py, PyAny>) -> Result<Value<'py>, Fault> {
        match Libtorch::of(object).and_then(|_| Self::in_place(object, 0)) {
            Some(value) => Ok(value),
            None => Value::of_array(&to_array(object)?, Leaf::Tensor),
        }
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
    if outruns_storage(&tensor).unwrap_or(false) {
        return Err(Fault::bad("a tensor whose storage was freed; clone it before that happens"));
    }
    // A zero tensor's clone has memory.
    Ok(if lacks_memory(&tensor).unwrap_or(false) { tensor.call_method0("clone")? } else { tensor })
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
    Ok(number(intern!(py, "data_ptr"))? <= skipped()?
        && number(intern!(py, "numel"))? > 0
        && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?)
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
    Ok(view(&checked(tensor)?).is_some())
}

fn view<'py>(tensor: &Bound<'py, PyAny>) -> Option<Bound<'py, PyUntypedArray>> {
    tensor.call_method0(intern!(tensor.py(), "numpy")).ok()?.cast_into().ok()
}

/// A view, or else a copy on the CPU; float32 holds every value of the types that NumPy lacks.
fn to_array<'py>(tensor: &Bound<'py, PyAny>) -> Result<Bound<'py, PyUntypedArray>, Fault> {
    let tensor = checked(tensor)?;
    if lacks_memory(&tensor).unwrap_or(false) {
        return Err(Fault::bad("a tensor with no memory of its own, such as a functionalized one"));
    }
    if let Some(view) = view(&tensor) {
        return Ok(view);
    }
    let steps = ["detach", "cpu", "to_dense", "resolve_neg"];
    let on_host = steps.iter().try_fold(tensor, |tensor, step| tensor.call_method0(step))?;
    if let Some(view) = view(&on_host) {
        return Ok(view);
    }
    let floats = on_host.call_method0("float")?.call_method0("numpy")?;
    Ok(floats.cast_into().map_err(PyErr::from)?)
}
