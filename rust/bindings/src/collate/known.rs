//! Shows Python the core's table of known columns.

use fastcollate_core::columns::{self, Pad, TABLE};
use pyo3::prelude::*;

/// Lists each known column's name, role and pad value. The value is `None` where the tokenizer
/// decides it.
#[pyfunction]
pub fn known_columns() -> Vec<(&'static str, String, Option<i64>)> {
    let value = |pad| if let Pad::Value(value) = pad { Some(value) } else { None };
    TABLE.map(|known| (known.name, format!("{:?}", known.role), value(known.pad))).into()
}

/// Whether the name says that a column's integers are a loss's targets.
#[pyfunction]
pub fn are_labels(name: &str) -> bool {
    columns::are_labels(name)
}
