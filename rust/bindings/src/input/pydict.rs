//! Takes a row's cells in order, which is several times faster than looking each one up.

use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::PyDict;

/// Appends the row's values to `columns` while its keys match `keys` by identity, in order, and
/// returns the number appended. A tokenizer's rows all share their keys, and so do a dataset's.
///
/// It uses `PyDict_Next`, because PyO3's iterator would panic if another thread changed the row.
#[inline(always)]
pub fn take_in_order<'py>(
    row: &Bound<'py, PyDict>,
    keys: &[Bound<'py, PyAny>],
    columns: &mut [Vec<Bound<'py, PyAny>>],
) -> usize {
    with_critical_section(row, || {
        let (mut position, mut found, mut value) = (0, null_mut(), null_mut());
        for (at, (key, column)) in keys.iter().zip(columns).enumerate() {
            // SAFETY: the row is locked and no Python code runs, so it does not change between the
            // calls, and it keeps `value` alive until a reference to that is taken.
            unsafe {
                let more = ffi::PyDict_Next(
                    row.as_ptr(),
                    &raw mut position,
                    &raw mut found,
                    &raw mut value,
                );
                if more == 0 || found != key.as_ptr() {
                    return at;
                }
                column.push(Bound::from_borrowed_ptr(row.py(), value));
            }
        }
        keys.len()
    })
}
