//! Reads an unchanged tokenizer of transformers from its `__dict__`.
//!
//! Its properties take microseconds, and they are needed for every batch, since a user may change
//! the tokenizer at any time. Each method gives `None` where the tokenizer itself must be asked.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyType};

/// A number that changes whenever an attribute of the class, or of a base, is set or deleted. No
/// two classes have the same one.
///
/// CPython's own attribute cache rests on it. It is 0 from a change until the next lookup.
fn class_version(class: &Bound<'_, PyType>) -> u32 {
    // SAFETY: a live type has this field, which is aligned, and which CPython writes either with
    // the GIL held or atomically.
    unsafe {
        let tag = &raw mut (*class.as_type_ptr()).tp_version_tag;
        AtomicU32::from_ptr(tag).load(Relaxed)
    }
}

named_tuple! {
    /// `fastcollate.collators.shared.tokenizer_fields.PrivateNames`.
    pub struct PrivateNames {
        special_tokens: Py<PyString>,
        backend: Py<PyString>,
        pad_type_id: Py<PyString>,
        patchable: Vec<Py<PyString>>,
    }
}

#[pyclass(frozen, module = "fastcollate._native")]
pub struct StockTokenizers {
    /// Says of a class and its version whether it has transformers' own methods.
    is_stock_class: Py<PyAny>,
    last_stock_version: AtomicU32,
    names: PrivateNames,
}

type Object<'py> = Bound<'py, PyAny>;
/// `fastcollate.collators.shared.tokenizer_fields.Traits`.
type Traits<'py> = (Object<'py>, Object<'py>, Object<'py>, Object<'py>, bool);

#[pymethods]
impl StockTokenizers {
    #[new]
    fn new(is_stock_class: Py<PyAny>, names: PrivateNames) -> Self {
        Self { is_stock_class, last_stock_version: AtomicU32::new(0), names }
    }

    /// Whether neither the tokenizer's class nor the object has a method of its own.
    fn includes(&self, tokenizer: &Object<'_>) -> bool {
        self.attributes(tokenizer).is_some()
    }

    /// The id of the special token with this `name`, such as `"eos_token"`.
    fn id_of<'py>(
        &self,
        tokenizer: &Object<'py>,
        name: &Bound<'py, PyString>,
    ) -> Option<Object<'py>> {
        self.special_id(&self.attributes(tokenizer)?, name)
    }

    fn traits_of<'py>(&self, tokenizer: &Object<'py>) -> Option<Traits<'py>> {
        let (py, own) = (tokenizer.py(), self.attributes(tokenizer)?);
        let get = |name: &Bound<'py, PyString>| own.get_item(name).ok()?;
        let inputs = get(intern!(py, "model_input_names"))?.cast_into_exact::<PyList>().ok()?;
        Some((
            inputs.get_item(0).ok()?,
            self.special_id(&own, intern!(py, "pad_token"))?,
            get(self.names.pad_type_id.bind(py))?,
            get(intern!(py, "padding_side"))?,
            inputs.contains(intern!(py, "attention_mask")).ok()?,
        ))
    }
}

impl StockTokenizers {
    fn attributes<'py>(&self, tokenizer: &Object<'py>) -> Option<Bound<'py, PyDict>> {
        let (py, class) = (tokenizer.py(), tokenizer.get_type());
        let version = Some(class_version(&class)).filter(|&version| version != 0)?;
        if version != self.last_stock_version.load(Relaxed) {
            self.is_stock_class
                .call1(py, (class, version))
                .ok()?
                .is_truthy(py)
                .ok()?
                .then_some(())?;
            self.last_stock_version.store(version, Relaxed);
        }
        let own = tokenizer.getattr(intern!(py, "__dict__")).ok()?.cast_into::<PyDict>().ok()?;
        let is_patched = self.names.patchable.iter().any(|name| own.contains(name).unwrap_or(true));
        (!is_patched).then_some(own)
    }

    fn special_id<'py>(
        &self,
        own: &Bound<'py, PyDict>,
        name: &Bound<'py, PyString>,
    ) -> Option<Object<'py>> {
        let token = own.get_item(&self.names.special_tokens).ok()??.get_item(name).ok()?;
        let text = token.is_truthy().ok()?.then(|| token.str())?.ok()?;
        let backend = own.get_item(&self.names.backend).ok()??;
        let id = backend.call_method1(intern!(own.py(), "token_to_id"), (text,)).ok()?;
        (!id.is_none()).then_some(id)
    }
}
