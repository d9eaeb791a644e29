//! Reads Python's integers from memory, which is several times faster than the C API.
//!
//! This is the only file that knows CPython's layouts. Other interpreters, versions that it was
//! not written for and free-threaded builds read nothing here, and take the C API for every item.

pub use imp::{length_if_ints, prefetch, read_run, verify_layout};

#[cfg(not(any(PyPy, GraalPy, Py_GIL_DISABLED, Py_LIMITED_API, Py_3_16)))]
mod imp {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use fastcollate_core::element::{Element, Kind, Scalar};
    use fastcollate_core::simd::vectorized;
    use pyo3::ffi::{self, PyObject};
    use pyo3::prelude::*;
    use pyo3::types::PyList;

    use crate::input::prefetch;

    static IS_VERIFIED: AtomicBool = AtomicBool::new(false);

    /// The start of `PyLongObject`, with 30-bit digits.
    #[repr(C)]
    struct Long {
        header: PyObject,
        /// Until 3.11 the count of digits, negated for a negative number. From 3.12 that count
        /// above three bits, of which the lowest two say positive (0), zero (1) or negative (2).
        tag: isize,
        digit: u32,
    }

    /// The value of an `int` of at most one digit.
    ///
    /// # Safety
    /// `object` is a live object, and the thread holds the GIL.
    #[inline(always)]
    unsafe fn small_int(object: *mut PyObject) -> Option<i64> {
        let long = object.cast::<Long>();
        // SAFETY: every object has a type, and an exact `int` has a tag. The digit is read only if
        // the tag says that there is one: zero's may be unset or absent.
        unsafe {
            if (*object).ob_type != &raw mut ffi::PyLong_Type {
                return None;
            }
            // The third bit is a flag that says nothing of the value.
            let (tag, [positive, zero, negative]) = if cfg!(Py_3_12) {
                ((*long).tag & !4, [8, 1, 10])
            } else {
                ((*long).tag, [1, 0, -1])
            };
            if tag == positive {
                return Some((*long).digit.into());
            }
            rarely();
            if tag == negative {
                Some(-i64::from((*long).digit))
            } else {
                (tag == zero).then_some(0)
            }
        }
    }

    #[cold]
    #[inline(always)]
    fn rarely() {}

    /// # Safety
    /// As for [`small_int`].
    #[inline(always)]
    unsafe fn number<T: Element>(object: *mut PyObject) -> Option<T> {
        // SAFETY: the caller vouches for the object; a float's value is read only from a float.
        unsafe {
            match const { T::DTYPE.kind() } {
                Kind::Bool if object == ffi::Py_True() => T::from_scalar(Scalar::Bool(true)),
                Kind::Bool => (object == ffi::Py_False()).then(T::zeroed),
                Kind::Float if ffi::PyFloat_CheckExact(object) != 0 => {
                    T::from_scalar(Scalar::Float(ffi::PyFloat_AS_DOUBLE(object)))
                }
                _ => T::from_scalar(Scalar::Int(small_int(object)?)),
            }
        }
    }

    /// The items of a list or tuple; none for any other object.
    ///
    /// # Safety
    /// No Python code may run while the slice is in use, since it could resize the list.
    #[inline(always)]
    unsafe fn items<'a>(sequence: &'a Bound<'_, PyAny>) -> &'a [*mut PyObject] {
        let object = sequence.as_ptr();
        // SAFETY: each layout is read only after its type was checked. Both hold `ob_size` items;
        // an empty list's pointer may be null, and is not used.
        unsafe {
            let first = if ffi::PyList_Check(object) != 0 {
                (*object.cast::<ffi::PyListObject>()).ob_item
            } else if ffi::PyTuple_Check(object) != 0 {
                (&raw mut (*object.cast::<ffi::PyTupleObject>()).ob_item).cast()
            } else {
                return &[];
            };
            match ffi::Py_SIZE(object).cast_unsigned() {
                0 => &[],
                len => std::slice::from_raw_parts(first, len),
            }
        }
    }

    const BLOCK: usize = 16;

    /// Copies items from `start` on, for as long as they are plain numbers that fit. Returns how
    /// many it copied; the caller reads the next one through the C API and calls again.
    pub fn read_run<T: Element>(sequence: &Bound<'_, PyAny>, start: usize, out: &mut [T]) -> usize {
        // SAFETY: nothing below calls into Python.
        let items = unsafe { items(sequence) }.get(start..start + out.len());
        let Some(items) = items.filter(|_| IS_VERIFIED.load(Relaxed)) else { return 0 };
        // SAFETY: the sequence keeps its items alive, and `Bound` proves that the GIL is held.
        let read = |object| unsafe { number::<T>(object) };
        vectorized(
            #[inline(always)]
            || {
                let mut done = 0;
                for (block, slots) in items.chunks_exact(BLOCK).zip(out.chunks_exact_mut(BLOCK)) {
                    prefetch::line(block.as_ptr().wrapping_add(4 * BLOCK));
                    prefetch::line(block.as_ptr().wrapping_add(4 * BLOCK + BLOCK / 2));
                    // Masks and labels are long runs of one object: compare pointers, read it once.
                    let first = block[0];
                    let differences =
                        || block.iter().fold(0, |all, item| all | (item.addr() ^ first.addr()));
                    if first == block[BLOCK - 1] && differences() == 0 {
                        let Some(value) = read(first) else { return done };
                        slots.fill(value);
                    } else {
                        // Two integers share a line, and a row's were mostly allocated in order.
                        if let Some(ahead) = items.get(done + 2 * BLOCK..done + 3 * BLOCK) {
                            ahead.iter().step_by(2).for_each(|&item| prefetch::line(item));
                        }
                        for (at, (slot, &item)) in slots.iter_mut().zip(block).enumerate() {
                            let Some(value) = read(item) else { return done + at };
                            *slot = value;
                        }
                    }
                    done += BLOCK;
                }
                for (slot, &item) in out[done..].iter_mut().zip(&items[done..]) {
                    let Some(value) = read(item) else { break };
                    *slot = value;
                    done += 1;
                }
                done
            },
        )
    }

    /// The length of a list or tuple whose first item is an exact `int`.
    #[inline]
    pub fn length_if_ints(sequence: &Bound<'_, PyAny>) -> Option<usize> {
        // SAFETY: nothing here calls into Python, and the sequence keeps its items alive.
        unsafe {
            let items = items(sequence);
            (ffi::PyLong_CheckExact(*items.first()?) != 0).then_some(items.len())
        }
    }

    /// Fetches the pointers that a sequence starts with.
    #[inline]
    pub fn prefetch(sequence: &Bound<'_, PyAny>) {
        // SAFETY: nothing here calls into Python.
        prefetch::start_of(unsafe { items(sequence) });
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
            let found = unsafe { small_int(object.as_ptr()) };
            found == (value.abs() < 1 << 30).then_some(value)
        });
        IS_VERIFIED.store(agrees, Relaxed);
        Ok(agrees)
    }
}

#[cfg(any(PyPy, GraalPy, Py_GIL_DISABLED, Py_LIMITED_API, Py_3_16))]
mod imp {
    use pyo3::prelude::*;

    pub fn read_run<T>(_: &Bound<'_, PyAny>, _: usize, _: &mut [T]) -> usize {
        0
    }

    pub fn length_if_ints(_: &Bound<'_, PyAny>) -> Option<usize> {
        None
    }

    pub fn prefetch(_: &Bound<'_, PyAny>) {}

    #[allow(clippy::unnecessary_wraps)]
    pub fn verify_layout(_: Python<'_>) -> PyResult<bool> {
        Ok(false)
    }
}
