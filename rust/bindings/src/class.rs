//! Lets Python keep what it has learnt of a class for as long as the class stays as it is.

use pyo3::prelude::*;
use pyo3::types::PyType;

/// A number that changes whenever an attribute of the class, or of a base, is set or deleted.
///
/// CPython's own attribute cache rests on it. It is 0 from a change until the next lookup.
#[pyfunction]
pub fn class_version(class: &Bound<'_, PyType>) -> u32 {
    // SAFETY: a live type has this field, which is aligned, and which CPython writes either with
    // the GIL held or atomically.
    unsafe {
        let tag = &raw mut (*class.as_type_ptr()).tp_version_tag;
        std::sync::atomic::AtomicU32::from_ptr(tag).load(std::sync::atomic::Ordering::Relaxed)
    }
}
