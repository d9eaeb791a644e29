//! The dtypes that each framework gets.

use fastcollate_core::element::DType::{F32, F64, I32, I64};
use fastcollate_core::typing::{Dtypes, Leaf};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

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
