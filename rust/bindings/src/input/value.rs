//! Tells what a Python object is to a collator.

use fastcollate_core::element::{DType, Kind, Scalar};
use fastcollate_core::shape::MAX_ELEMENTS;
use fastcollate_core::typing::Leaf;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyList, PySequence, PyString, PyTuple, PyType};

use super::array::{self, dtype_of, from_scalar, with_bytes};
use super::arrow::Run;
use super::copy::Fault;
use super::imported::{NA, TENSOR};
use super::memory::{Memory, read_number};
use super::missing::{refuse_masked, refuse_nulls};
use super::tensor::Tensor;

#[derive(Clone)]
pub enum Value<'py> {
    Number(Scalar, Leaf),
    /// A list or a tuple.
    Items(Bound<'py, PyAny>),
    /// Of at least one dimension.
    Array(Bound<'py, PyUntypedArray>, DType, Leaf),
    Tensor(Tensor<'py>),
    /// A list in an Arrow column.
    Arrow(Run),
    None,
    Other(Bound<'py, PyAny>),
}

impl<'py> Value<'py> {
    #[inline]
    pub fn of(object: &Bound<'py, PyAny>) -> Result<Self, Fault> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            Ok(Self::Items(object.clone()))
        } else if object.is_exact_instance_of::<PyInt>() {
            integer(object)
        } else {
            Self::of_rest(object)
        }
    }

    fn of_rest(object: &Bound<'py, PyAny>) -> Result<Self, Fault> {
        let py = object.py();
        let other = || Ok(Self::Other(object.clone()));
        if let Ok(array) = object.cast::<PyUntypedArray>() {
            refuse_masked(array)?;
            return Self::of_array(array, Leaf::Array);
        }
        if object.is_none() {
            return Ok(Self::None);
        }
        if let Ok(flag) = object.cast::<PyBool>() {
            return Ok(Self::Number(Scalar::Bool(flag.is_true()), Leaf::Python(Kind::Bool)));
        }
        if object.is_instance_of::<PyString>() || object.is_instance_of::<PyBytes>() {
            return other();
        }
        // Before floats, since `np.float64` is one.
        if let Some(array) = from_scalar(object)? {
            return Self::of_array(&array, Leaf::NumPyScalar);
        }
        if let Ok(float) = object.cast::<PyFloat>() {
            return Ok(Self::Number(Scalar::Float(float.value()), Leaf::Python(Kind::Float)));
        }
        if TENSOR.includes(object) {
            return Tensor::value(object);
        }
        let class = object.get_type();
        if class.hasattr(intern!(py, "__array__"))? {
            let array = py.import(intern!(py, "numpy"))?.call_method1("asarray", (object,))?;
            let array = array.cast().map_err(PyErr::from)?;
            refuse_nulls(object, array)?;
            return Self::of_array(array, Leaf::Array);
        }
        if class.hasattr(intern!(py, "__index__"))? {
            return integer(object);
        }
        match object.cast::<PySequence>() {
            Ok(sequence) => listed(sequence),
            Err(_) if NA.includes(object) => Ok(Self::None),
            Err(_) => other(),
        }
    }

    pub(super) fn of_array(
        array: &Bound<'py, PyUntypedArray>,
        leaf: fn(DType) -> Leaf,
    ) -> Result<Self, Fault> {
        let descriptor = array.dtype();
        match (dtype_of(&descriptor), array.ndim()) {
            (Some(dtype), 0) => {
                // SAFETY: reading a number runs no Python code.
                let value = unsafe { with_bytes(array, dtype, |bytes| read_number(bytes, dtype)) }?;
                Ok(Self::Number(value, leaf(dtype)))
            }
            (Some(dtype), _) => Ok(Self::Array(array.clone(), dtype, leaf(dtype))),
            (None, 1..) if descriptor.kind() == b'O' => listed(array),
            // bfloat16 and its kin, as TensorFlow and JAX give them.
            (None, _) if is_real_of_ml_dtypes(&descriptor.typeobj())? => {
                let floats = array.call_method1("astype", ("float32",))?;
                Self::of_array(floats.cast().map_err(PyErr::from)?, leaf)
            }
            (None, _) => Ok(Self::Other(array.clone().into_any())),
        }
    }

    /// Word ids as integers. `datasets` formats a list that has `None` as floats with NaN.
    #[inline(never)]
    pub fn without_nans(self) -> Result<Self, Fault> {
        let array = match &self {
            Self::Array(array, DType::F32 | DType::F64, _) => array.clone().into_any(),
            Self::Tensor(tensor) if matches!(tensor.dtype, DType::F32 | DType::F64) => {
                tensor.to_python()?.call_method0("detach")?.call_method0("numpy")?
            }
            _ => return Ok(self),
        };
        let (numpy, array) = (array.py().import("numpy")?, &array);
        let is_nan = numpy.call_method1("isnan", (array,))?;
        let filled = numpy.call_method1("where", (is_nan, -1, array))?;
        let filled = filled.cast::<PyUntypedArray>().map_err(PyErr::from)?;
        let find_misfit = |bytes: &[u8]| {
            let values = bytemuck::cast_slice(bytes).iter().copied();
            values.map(Scalar::Float).find(|&value| !DType::I64.holds(value))
        };
        // SAFETY: the search runs no Python code.
        let misfit = unsafe { with_bytes(filled, DType::F64, find_misfit) }?;
        match misfit {
            Some(value) => Err(Fault::Misfit(value)),
            None => Self::of(&filled.call_method1("astype", ("int64",))?),
        }
    }

    /// The memory of an array or a tensor that needs no copy to be read.
    ///
    /// # Safety
    /// See [`Memory`].
    #[inline(always)]
    pub(super) unsafe fn memory(&self) -> Option<Memory<'_>> {
        // SAFETY: the caller runs no Python code.
        unsafe {
            match self {
                Self::Array(array, ..) => array::memory(array),
                Self::Tensor(tensor) => tensor.memory(),
                _ => None,
            }
        }
    }

    /// How many items a sequence has now; `None` for anything else.
    #[inline]
    pub fn length(&self) -> Option<usize> {
        match self {
            Self::Items(items) => match items.cast::<PyList>() {
                Ok(list) => Some(list.len()),
                Err(_) => items.cast::<PyTuple>().ok().map(PyTupleMethods::len),
            },
            Self::Array(array, ..) => array.shape().first().copied(),
            Self::Tensor(tensor) => tensor.length(),
            Self::Arrow(run) => Some(run.length()),
            _ => None,
        }
    }

    /// One item of a sequence.
    #[inline]
    pub fn item(&self, at: usize) -> Result<Self, Fault> {
        let item = match self {
            Self::Items(items) => match items.cast::<PyList>() {
                Ok(list) => list.get_item(at),
                Err(_) => items.cast::<PyTuple>().map_err(PyErr::from)?.get_item(at),
            },
            Self::Array(array, _, leaf) => {
                return Ok(match Self::of(&array.get_item(at)?)? {
                    Self::Array(part, dtype, _) => Self::Array(part, dtype, *leaf),
                    Self::Number(value, _) => Self::Number(value, *leaf),
                    other => other,
                });
            }
            Self::Tensor(tensor) => return tensor.item(at),
            Self::Arrow(run) => return run.item(at).ok_or_else(Fault::changed),
            _ => return Err(Fault::changed()),
        };
        Self::of(&item.map_err(|_| Fault::changed())?)
    }

    /// The value as a Python object. Arrow's lists become Python's.
    pub fn to_python(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Number(Scalar::Bool(value), _) => value.into_bound_py_any(py),
            Self::Number(Scalar::Int(value), _) => value.into_bound_py_any(py),
            Self::Number(Scalar::UInt(value), _) => value.into_bound_py_any(py),
            Self::Number(Scalar::Float(value), _) => value.into_bound_py_any(py),
            Self::Items(object) | Self::Other(object) => Ok(object.clone()),
            Self::Array(array, ..) => Ok(array.clone().into_any()),
            Self::Tensor(tensor) => tensor.to_python(),
            Self::Arrow(run) => {
                let list = PyList::empty(py);
                for item in (0..).map_while(|at| run.item(at)) {
                    list.append(item.to_python(py)?)?;
                }
                Ok(list.into_any())
            }
            Self::None => Ok(py.None().into_bound(py)),
        }
    }

    /// For error messages.
    pub fn describe(&self) -> String {
        match self {
            Self::Number(value, _) => format!("the number {value}"),
            Self::Items(_) | Self::Array(..) | Self::Tensor(_) | Self::Arrow(_) => {
                format!("a sequence of {}", self.length().unwrap_or(0))
            }
            Self::None => "None".into(),
            Self::Other(object) => describe(object),
        }
    }
}

fn is_real_of_ml_dtypes(class: &Bound<'_, PyType>) -> PyResult<bool> {
    Ok(class.module()? == "ml_dtypes" && !class.name()?.to_str()?.contains("complex"))
}

pub fn describe(object: &Bound<'_, PyAny>) -> String {
    if let Ok(text) = object.cast::<PyString>() {
        return format!(
            "the text {:?}",
            text.to_string_lossy().chars().take(40).collect::<String>()
        );
    }
    if let Ok(array) = object.cast::<PyUntypedArray>() {
        return format!("an array of {}", array.dtype());
    }
    let name = object.get_type().name().map_or_else(|_| "?".into(), |name| name.to_string());
    format!("an object of type {name}")
}

fn integer<'py>(object: &Bound<'py, PyAny>) -> Result<Value<'py>, Fault> {
    let value = match object.extract::<i64>() {
        Ok(value) => Scalar::Int(value),
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyOverflowError>(object.py()) => {
            let too_large = |_| Fault::bad("an integer does not fit 64 bits");
            Scalar::UInt(object.extract().map_err(too_large)?)
        }
        Err(error) => return Err(error.into()),
    };
    Ok(Value::Number(value, Leaf::Python(Kind::Int)))
}

/// Copies a `range`, a `deque` or the like into a list, reading no further than its length.
fn listed<'py>(sequence: &Bound<'py, PyAny>) -> Result<Value<'py>, Fault> {
    let len = sequence.len()?;
    if len > MAX_ELEMENTS {
        return Err(Fault::bad(format!("{len} values, more than the limit of {MAX_ELEMENTS}")));
    }
    let list = PyList::empty(sequence.py());
    for item in sequence.try_iter()?.take(len) {
        list.append(item?)?;
    }
    Ok(Value::Items(list.into_any()))
}

/// A number given as an option, such as a pad value.
pub fn scalar(option: &str, object: &Bound<'_, PyAny>) -> crate::error::Result<Scalar> {
    match Value::of(object) {
        Ok(Value::Number(value, _)) => Ok(value),
        Err(Fault::Python(error)) => Err(error.into()),
        _ => {
            let problem = format!("{option} must be a number of 64 bits, not {}", describe(object));
            Err(fastcollate_core::Error::Batch(problem).into())
        }
    }
}
