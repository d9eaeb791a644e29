//! `fastcollate._native`: reads Python's rows, runs the kernels, and returns NumPy arrays.

use pyo3::prelude::*;

#[pymodule]
mod _native {}
