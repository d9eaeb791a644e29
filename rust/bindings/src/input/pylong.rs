//! Reads Python's integers from memory, which is several times faster than the C API.
//!
//! This is the only file that knows their layout. Free-threaded builds, and versions that it was
//! not written for, ask the C API.

pub use imp::{is_readable, positive, small_int, verify_layout};

#[cfg(not(any(Py_GIL_DISABLED, Py_3_16)))]
mod imp {
    use std::hint::select_unpredictable;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use pyo3::ffi::{self, PyObject};
    use pyo3::prelude::*;
    use pyo3::types::PyList;

    static IS_VERIFIED: AtomicBool = AtomicBool::new(false);

    /// The start of `PyLongObject`, with 30-bit digits.
    #[repr(C)]
    struct Long {
        header: PyObject,
        /// Until 3.11 the count of digits, negated for a negative number. From 3.12 that count
        /// above three bits: a flag that says nothing of the value, and two that say positive (0),
        /// zero (1) or negative (2).
        tag: isize,
        digit: u32,
    }

    /// An exact `int`'s sign, if it has at most one digit.
    ///
    /// # Safety
    /// `object` is a live object.
    #[inline(always)]
    unsafe fn sign(object: *mut PyObject) -> Option<isize> {
        // SAFETY: every object has a type, and an exact `int` has a tag.
        let tag = unsafe {
            if ffi::PyLong_CheckExact(object) == 0 {
                return None;
            }
            (*object.cast::<Long>()).tag
        };
        if cfg!(Py_3_12) {
            (tag.cast_unsigned() < 2 << 3).then_some(1 - (tag & 3))
        } else {
            (-1..=1).contains(&tag).then_some(tag)
        }
    }

    /// The value of an `int` from 1 to 2^30 - 1, as nearly every id is.
    ///
    /// # Safety
    /// `object` is a live object, and [`is_readable`] holds.
    #[inline(always)]
    pub unsafe fn positive(object: *mut PyObject) -> Option<i64> {
        let long = object.cast::<Long>();
        let (bits, one_digit) = if cfg!(Py_3_12) { (!4, 1 << 3) } else { (!0, 1) };
        // SAFETY: the tag is read only from an `int`, and the digit only if the tag counts one.
        unsafe {
            let is_positive =
                ffi::PyLong_CheckExact(object) != 0 && (*long).tag & bits == one_digit;
            is_positive.then(|| (*long).digit.into())
        }
    }

    /// The value of an `int` of at most one digit. It does not branch on the sign, since a tagger's
    /// labels mix -100, 0 and 1 in no order that a CPU could predict.
    ///
    /// # Safety
    /// As for [`positive`].
    #[inline(always)]
    pub unsafe fn small_int(object: *mut PyObject) -> Option<i64> {
        static ZERO: u32 = 0;
        // SAFETY: the object is an `int`. Zero's digit, which may be unset or absent, is not read.
        unsafe {
            let sign = sign(object)?;
            let digit = &raw const (*object.cast::<Long>()).digit;
            let digit = *select_unpredictable(sign == 0, &raw const ZERO, digit);
            Some(sign as i64 * i64::from(digit))
        }
    }

    #[inline(always)]
    pub fn is_readable() -> bool {
        IS_VERIFIED.load(Relaxed)
    }

    /// Turns direct reading on if it agrees with the C API.
    pub fn verify_layout(py: Python<'_>) -> PyResult<bool> {
        let digits = py.import("sys")?.getattr("int_info")?;
        if digits.getattr("bits_per_digit")?.extract::<u32>()? != 30 {
            return Ok(false);
        }
        let samples =
            [0, 1, -1, -100, 256, 257, 50_256, (1 << 30) - 1, 1 << 30, -(1 << 30), i64::MAX];
        let agrees = PyList::new(py, samples)?.iter().zip(samples).all(|(object, value)| {
            // SAFETY: `object` is alive, and an `int` is large enough for all that is read.
            let found = unsafe { (small_int(object.as_ptr()), positive(object.as_ptr())) };
            let small = (value.abs() < 1 << 30).then_some(value);
            found == (small, small.filter(|&value| value > 0))
        });
        IS_VERIFIED.store(agrees, Relaxed);
        Ok(agrees)
    }
}

#[cfg(any(Py_GIL_DISABLED, Py_3_16))]
mod imp {
    use pyo3::ffi::{self, PyObject};
    use pyo3::prelude::*;

    pub use small_int as positive;

    /// The value of an exact `int` that fits.
    ///
    /// # Safety
    /// `object` is a live object, and the thread is attached to the interpreter.
    #[inline(always)]
    pub unsafe fn small_int(object: *mut PyObject) -> Option<i64> {
        let mut overflow = 0;
        // SAFETY: given an exact `int`, the call runs no Python code and sets no error.
        let value = unsafe {
            (ffi::PyLong_CheckExact(object) != 0)
                .then(|| ffi::PyLong_AsLongLongAndOverflow(object, &raw mut overflow))
        };
        value.filter(|_| overflow == 0)
    }

    pub fn is_readable() -> bool {
        true
    }

    #[allow(clippy::unnecessary_wraps)]
    pub fn verify_layout(_: Python<'_>) -> PyResult<bool> {
        Ok(false)
    }
}
