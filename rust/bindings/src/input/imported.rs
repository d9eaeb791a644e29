//! Classes of libraries that we never import: if nobody has, no row holds one of their objects.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

pub static TENSOR: Imported = Imported::new("torch", "Tensor");
pub static MASKED_TENSOR: Imported = Imported::new("torch.masked", "MaskedTensor");
pub static MASKED_ARRAY: Imported = Imported::new("numpy.ma", "MaskedArray");
pub static MEMMAP: Imported = Imported::new("numpy", "memmap");
pub static SERIES: Imported = Imported::new("pandas", "Series");
pub static NA: Imported = Imported::new("pandas.api.typing", "NAType");
pub static USER_DICT: Imported = Imported::new("collections", "UserDict");

pub struct Imported {
    module: &'static str,
    name: &'static str,
    class: PyOnceLock<Py<PyType>>,
}

impl Imported {
    const fn new(module: &'static str, name: &'static str) -> Self {
        Self { module, name, class: PyOnceLock::new() }
    }

    /// Whether `object` is an instance of the class, or of a subclass.
    pub fn includes(&self, object: &Bound<'_, PyAny>) -> bool {
        let py = object.py();
        if self.class.get(py).is_none()
            && let Some(class) = self.find(py)
        {
            // Losing a race to set it stores the same class.
            let _ = self.class.set(py, class);
        }
        // SAFETY: both are live objects, and the second is a type.
        self.class.get(py).is_some_and(|class| unsafe {
            pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), class.bind(py).as_type_ptr()) != 0
        })
    }

    /// Whether `object` has this very class. It runs no Python code, so it is false until
    /// [`Self::includes`] has found the class.
    #[inline(always)]
    pub fn is_class_of(&self, object: &Bound<'_, PyAny>) -> bool {
        self.class
            .get(object.py())
            .is_some_and(|class| class.as_ptr() == object.get_type_ptr().cast())
    }

    fn find(&self, py: Python<'_>) -> Option<Py<PyType>> {
        // SAFETY: the interpreter keeps its dict of modules for as long as it runs.
        let modules = unsafe { Bound::from_borrowed_ptr(py, pyo3::ffi::PyImport_GetModuleDict()) };
        let module = modules.cast::<PyDict>().ok()?.get_item(self.module).ok()??;
        Some(module.getattr(self.name).ok()?.cast_into().ok()?.unbind())
    }
}
