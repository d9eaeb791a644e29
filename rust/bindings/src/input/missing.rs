//! Finds the values that a container marks as missing. Its memory holds ordinary numbers there.

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use super::array::{dtype_of, is_plain};
use super::copy::Fault;
use super::imported::{MASKED_ARRAY, MASKED_TENSOR};

/// Refuses a NumPy array of numbers in which any is masked.
pub fn refuse_masked(array: &Bound<'_, PyUntypedArray>) -> Result<(), Fault> {
    if is_plain(array) || !MASKED_ARRAY.includes(array) || dtype_of(&array.dtype()).is_none() {
        return Ok(());
    }
    refuse_any(&array.getattr("mask")?)
}

/// The data of a `torch.masked.MaskedTensor` that lacks no value; any other tensor as it is.
pub fn unmasked_tensor<'py>(tensor: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, Fault> {
    if !MASKED_TENSOR.includes(tensor) {
        return Ok(tensor.clone());
    }
    refuse_any(&tensor.call_method0("get_mask")?.call_method0("to_dense")?.bitnot()?)?;
    Ok(tensor.call_method0("get_data")?)
}

/// Refuses the nulls of pandas, pyarrow or Polars, which became NaN when `array` was made of `source`.
pub fn refuse_nulls(
    source: &Bound<'_, PyAny>,
    array: &Bound<'_, PyUntypedArray>,
) -> Result<(), Fault> {
    let py = source.py();
    if array.dtype().kind() != b'f' {
        return Ok(());
    }
    if source.hasattr(intern!(py, "is_null"))? {
        let nulls = source.call_method0("is_null")?;
        return refuse_any(&py.import("numpy")?.call_method1("asarray", (nulls,))?);
    }
    // With one of NumPy's dtypes, which have no `na_value`, pandas holds NaN as a float like any other.
    match source.getattr_opt(intern!(py, "dtype"))? {
        Some(dtype) if dtype.hasattr(intern!(py, "na_value"))? && source.hasattr("isna")? => {
            refuse_any(&source.call_method0("isna")?)
        }
        _ => Ok(()),
    }
}

fn refuse_any(is_missing: &Bound<'_, PyAny>) -> Result<(), Fault> {
    if is_missing.call_method0("any")?.is_truthy()? { Err(Fault::Missing) } else { Ok(()) }
}

/// The cell as floats, with NaN for each value that is missing.
pub fn as_nans<'py>(cell: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, Fault> {
    if MASKED_TENSOR.includes(cell) {
        return Ok(cell.call_method0("double")?.call_method1("to_tensor", (f64::NAN,))?);
    }
    let floats = cell.py().import("numpy.ma")?.call_method1("asarray", (cell, "float64"))?;
    Ok(floats.call_method1("filled", (f64::NAN,))?)
}
