//! Makes a dict of a row of any type.

use fastcollate_core::Error;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyMapping, PyString, PyTuple, PyType};

use super::imported::{SERIES, USER_DICT};
use super::table::{Naming, snapshot};
use super::value::describe;
use crate::error::Result;

/// Whether a row's columns can be read with no copy: it is a `dict`, or a `UserDict` such as a
/// `BatchEncoding` that gives just what its `data` holds.
pub fn is_dict_backed(row: &Bound<'_, PyAny>) -> bool {
    row.is_exact_instance_of::<PyDict>()
        || USER_DICT.includes(row) && has_stock_access(&row.get_type()).unwrap_or(false)
}

/// transformers' classes have their own `__getitem__`, which looks a string up in `data`.
fn has_stock_access(class: &Bound<'_, PyType>) -> PyResult<bool> {
    const STOCK: [&str; 4] = ["UserDict", "Mapping", "BatchEncoding", "BatchFeature"];
    let py = class.py();
    for name in [intern!(py, "__getitem__"), intern!(py, "__iter__"), intern!(py, "keys")] {
        let method = class.getattr(name)?;
        let module = method.getattr(intern!(py, "__module__"))?;
        let path = method.getattr(intern!(py, "__qualname__"))?;
        let is_among = |dotted: &str, names: &[&str]| {
            dotted.split('.').next().is_some_and(|first| names.contains(&first))
        };
        if !is_among(module.extract()?, &["collections", "transformers"])
            || !is_among(path.extract()?, &STOCK)
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Any other row as a dict, and whether it was bare.
pub fn as_dict<'py>(
    at: usize,
    row: &Bound<'py, PyAny>,
    naming: Naming<'_, 'py>,
) -> Result<(Bound<'py, PyDict>, bool)> {
    let py = row.py();
    let dict = PyDict::new(py);
    let refuse = |problem: String| Err(Error::Row { row: at, problem }.into());
    let is_items = row.is_instance_of::<PyList>() || row.is_instance_of::<PyTuple>();
    let is_plain =
        row.is_exact_instance_of::<PyList>() || row.cast::<numpy::PyUntypedArray>().is_ok();
    if let Some(fields) = naming.fields.filter(|_| is_items) {
        let cells = snapshot(row, "a row")?;
        if cells.len() != fields.len() {
            return refuse(format!("{} fields, but columns= names {}", cells.len(), fields.len()));
        }
        fields.iter().zip(cells).try_for_each(|(key, cell)| dict.set_item(key, cell))?;
    } else if let Some(mapping) = (!is_plain).then(|| row.cast::<PyMapping>().ok()).flatten() {
        // `update` would read a dict subclass's storage, and not ask its `__getitem__`.
        for key in mapping.keys()? {
            dict.set_item(&key, mapping.get_item(&key)?)?;
        }
    } else if !is_plain && has_named_fields(row)? {
        let named = row.call_method0("to_dict")?.cast_into::<PyDict>().map_err(PyErr::from)?;
        if named.len() != row.len()? {
            return refuse("two of its fields have one name".into());
        }
        return Ok((named, false));
    } else if is_items && !is_plain && row.hasattr(intern!(py, "_asdict"))? {
        return Ok((row.call_method0("_asdict")?.cast_into().map_err(PyErr::from)?, false));
    } else if is_plain || is_sequence(&row.get_type())? && !row.is_instance_of::<PyString>() {
        let Some(name) = naming.bare else {
            return refuse("a sequence, not a mapping; name its fields with columns=(...)".into());
        };
        dict.set_item(name, row)?;
        return Ok((dict, true));
    } else if let Some(attributes) = row.getattr_opt(intern!(py, "__dict__"))? {
        dict.update(attributes.cast().map_err(PyErr::from)?)?;
    } else if row.hasattr("__dataclass_fields__")? {
        for field in py.import("dataclasses")?.call_method1("fields", (row,))?.try_iter()? {
            let name = field?.getattr("name")?.cast_into::<PyString>().map_err(PyErr::from)?;
            dict.set_item(&name, row.getattr(&name)?)?;
        }
    } else {
        return refuse(format!("expected a mapping of columns, found {}", describe(row)));
    }
    Ok((dict, false))
}

/// Whether it is a pandas `Series` with a name among its labels, as `frame.iloc[i]` is.
fn has_named_fields(row: &Bound<'_, PyAny>) -> PyResult<bool> {
    if !SERIES.includes(row) {
        return Ok(false);
    }
    let labels = row.getattr("index")?.call_method0("tolist")?;
    Ok(labels.cast::<PyList>()?.iter().any(|label| label.is_instance_of::<PyString>()))
}

fn is_sequence(class: &Bound<'_, PyType>) -> PyResult<bool> {
    let py = class.py();
    Ok(class.hasattr(intern!(py, "__len__"))?
        && class.hasattr(intern!(py, "__getitem__"))?
        && !class.hasattr(intern!(py, "__dataclass_fields__"))?)
}
