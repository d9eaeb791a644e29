//! Reads Python's named tuples into structs with the same field names.
//!
//! Looking each field up by name would cost every batch a microsecond. So the names are compared
//! once for each class, and the fields are then read by position.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

/// Declares a struct that is extracted from a named tuple with the same fields, in the same order.
macro_rules! named_tuple {
    ($(#[$meta:meta])* pub struct $name:ident $(<$py:lifetime>)? {
        $($(#[$field_meta:meta])* $visibility:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        pub struct $name $(<$py>)? {
            $($(#[$field_meta])* $visibility $field: $type,)*
        }

        named_tuple!(@extract $name [$($py)?] $($field)*);
    };
    (@extract $name:ident [] $($field:ident)*) => {
        named_tuple!(@impl 'py, $name, $($field)*);
    };
    (@extract $name:ident [$py:lifetime] $($field:ident)*) => {
        named_tuple!(@impl $py, $name<$py>, $($field)*);
    };
    (@impl $py:lifetime, $type:ty, $($field:ident)*) => {
        impl<$py> FromPyObject<'_, $py> for $type {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, $py, PyAny>) -> PyResult<Self> {
                use $crate::named_tuple::{Checked, checked, next_field};
                static CLASS: Checked = Checked::new();
                let tuple = checked(&CLASS, &object, &[$(stringify!($field)),*])?;
                let mut items = tuple.as_slice().iter();
                Ok(Self { $($field: next_field(&mut items, stringify!($field))?,)* })
            }
        }
    };
}

/// The first class whose field names were found right.
pub type Checked = PyOnceLock<Py<PyType>>;

#[inline]
pub fn checked<'a, 'py>(
    class: &Checked,
    object: &'a Bound<'py, PyAny>,
    names: &[&str],
) -> PyResult<&'a Bound<'py, PyTuple>> {
    let py = object.py();
    if !class.get(py).is_some_and(|class| object.is_exact_instance(class.bind(py))) {
        let found: Vec<String> = object.getattr(intern!(py, "_fields"))?.extract()?;
        if found != names {
            return Err(PyTypeError::new_err(format!(
                "expected the fields {names:?}, not {found:?}"
            )));
        }
        // Losing a race to set it only means that another class is checked each time.
        let _ = class.set(py, object.get_type().unbind());
    }
    Ok(object.cast()?)
}

#[inline]
pub fn next_field<'a, 'py: 'a, T: FromPyObject<'a, 'py>>(
    items: &mut impl Iterator<Item = &'a Bound<'py, PyAny>>,
    name: &str,
) -> PyResult<T> {
    let item = items.next().ok_or_else(|| unusable(name, "missing"))?;
    item.extract::<T>().map_err(|error| unusable(name, error.into()))
}

#[cold]
fn unusable(name: &str, problem: impl std::fmt::Display) -> PyErr {
    PyTypeError::new_err(format!("{name} is not usable ({problem})"))
}
