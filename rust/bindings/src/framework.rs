//! What each framework gets: its dtypes, and its tensors.

use fastcollate_core::element::DType::{F32, F64, I32, I64};
use fastcollate_core::typing::{Dtypes, Leaf};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framework {
    Torch,
    NumPy,
    TensorFlow,
    Jax,
}

impl Framework {
    pub fn dtypes(self) -> Dtypes {
        let (int, long, float) = match self {
            Self::Torch => (I64, I64, F32),
            Self::NumPy => (I64, I64, F64),
            Self::TensorFlow => (I32, I64, F32),
            Self::Jax => (I32, I32, F32),
        };
        Dtypes { int, long, float, keeps_ints: self != Self::TensorFlow }
    }

    /// Whether transformers stacks such cells as they are, where it converts other containers.
    pub fn owns(self, leaf: Leaf) -> bool {
        matches!((self, leaf), (Self::Torch, Leaf::Tensor(_)) | (Self::NumPy, Leaf::Array(_)))
    }
}

impl FromPyObject<'_, '_> for Framework {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match name.extract()? {
            "pt" => Ok(Self::Torch),
            "np" => Ok(Self::NumPy),
            "tf" => Ok(Self::TensorFlow),
            "jax" => Ok(Self::Jax),
            other => Err(PyValueError::new_err(format!("no framework is named {other:?}"))),
        }
    }
}

/// Makes a `batch_type` of the columns, with each NumPy array passed through `wrap`.
#[pyfunction]
pub fn wrap_arrays<'py>(
    columns: &Bound<'py, PyDict>,
    wrap: &Bound<'py, PyAny>,
    batch_type: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    let batch = batch_type.call0()?.cast_into::<PyDict>()?;
    for (name, column) in columns {
        let is_array = column.is_exact_instance_of::<PyUntypedArray>();
        batch.set_item(name, if is_array { wrap.call1((column,))? } else { column })?;
    }
    Ok(batch)
}
