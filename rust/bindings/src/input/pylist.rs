//! Reads the numbers of a list or tuple in place, without taking a reference to each.

use fastcollate_core::element::{Element, Kind, Scalar};
use fastcollate_core::placement::Placement;
use fastcollate_core::simd::{fill_inline, vectorized};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;

use super::{prefetch, pylong};

type Item = *mut PyObject;

const BLOCK: usize = 16;
/// After a number below 1, so many blocks are read as signed.
const RETRY: usize = 8;

/// Calls `read` with the items of a list or tuple, or with none for any other object. They are
/// alive, and no thread changes them.
///
/// # Safety
/// `read` runs no Python code, which could resize the list.
#[inline(always)]
unsafe fn with_items<R>(sequence: &Bound<'_, PyAny>, read: impl FnOnce(&[Item]) -> R) -> R {
    let object = sequence.as_ptr();
    // With a GIL this locks nothing. Without one, it is the lock under which CPython itself walks
    // a list's items, as `list.copy` does.
    with_critical_section(
        sequence,
        #[inline(always)]
        || {
            // SAFETY: the items are asked only of a list or tuple, which has `Py_SIZE` of them.
            // An empty list's pointer may be null, and is not used.
            read(unsafe {
                let is_items = ffi::PyList_Check(object) != 0 || ffi::PyTuple_Check(object) != 0;
                match if is_items { ffi::Py_SIZE(object).cast_unsigned() } else { 0 } {
                    0 => &[],
                    len => std::slice::from_raw_parts(ffi::PySequence_Fast_ITEMS(object), len),
                }
            })
        },
    )
}

/// # Safety
/// `item` is a live object, and `pylong::is_readable` holds.
#[inline(always)]
unsafe fn number<T: Element>(item: Item) -> Option<T> {
    // SAFETY: the caller vouches for the object; a float's value is read only from a float.
    unsafe {
        match const { T::DTYPE.kind() } {
            Kind::Bool if item == ffi::Py_True() => T::from_scalar(Scalar::Bool(true)),
            Kind::Bool => (item == ffi::Py_False()).then(T::zeroed),
            Kind::Float if ffi::PyFloat_CheckExact(item) != 0 => {
                T::from_scalar(Scalar::Float(ffi::PyFloat_AS_DOUBLE(item)))
            }
            _ => T::from_scalar(Scalar::Int(pylong::small_int(item)?)),
        }
    }
}

/// Reads items for as long as they are plain numbers that fit, and returns how many were.
///
/// # Safety
/// As for [`number`], for each item.
#[inline(always)]
unsafe fn read_each<T: Element>(items: &[Item], out: &mut [T]) -> usize {
    for (at, (slot, &item)) in out.iter_mut().zip(items).enumerate() {
        // SAFETY: the caller vouches for the item.
        let Some(value) = (unsafe { number(item) }) else { return at };
        *slot = value;
    }
    items.len()
}

/// Whether every item of the block is that very object.
#[inline(always)]
fn is_run(block: &[Item; BLOCK], of: Item) -> bool {
    let differences = block.iter().fold(0, |all, item| all | (item.addr() ^ of.addr()));
    // Objects are aligned, so this asks for no difference; `== 0` compiles to slower shuffles.
    differences < align_of::<PyObject>()
}

/// Reads a block of plain numbers; `None` if it holds anything else. With `ARE_IDS`, integers must
/// be positive, which is faster to read.
///
/// # Safety
/// As for [`number`], for each item of `block`.
#[inline(always)]
unsafe fn read_block<T: Element, const ARE_IDS: bool>(
    block: &[Item; BLOCK],
    ahead: &[Item; BLOCK],
    out: &mut [T; BLOCK],
) -> Option<()> {
    for at in 0..BLOCK {
        // Two integers share a line. Prefetches in one burst would cost a quarter of this loop.
        if ARE_IDS && at % 2 == 0 {
            prefetch::line(ahead[at]);
        }
        // SAFETY: the caller vouches for the item.
        out[at] = unsafe {
            match const { T::DTYPE.kind() } {
                Kind::Int if ARE_IDS => T::from_scalar(Scalar::Int(pylong::positive(block[at])?))?,
                _ => number(block[at])?,
            }
        };
    }
    Some(())
}

/// As [`read_each`], a block at a time.
///
/// # Safety
/// As for [`number`], for each item.
#[inline(always)]
unsafe fn read_blocks<T: Element>(items: &[Item], out: &mut [T]) -> usize {
    let Some(last) = items.len().checked_sub(BLOCK) else {
        // SAFETY: the caller vouches for the items.
        return unsafe { read_each(items, out) };
    };
    let out = &mut out[..items.len()];
    // Masks and labels are long runs of one object: compare pointers, and read it once.
    let (mut repeated, mut value) = (std::ptr::null_mut(), T::zeroed());
    // Tags have a number below 1 in nearly every block, and each failed attempt to read them as
    // ids costs a mispredicted branch.
    let (mut start, mut signed_blocks) = (0, 0);
    loop {
        let block_at = |at: usize| &items[at..].as_chunks().0[0];
        let (block, slots) = (block_at(start), &mut out[start..].as_chunks_mut().0[0]);
        prefetch::line(block.as_ptr().wrapping_add(4 * BLOCK));
        prefetch::line(block.as_ptr().wrapping_add(4 * BLOCK + BLOCK / 2));
        // SAFETY: as above.
        unsafe {
            if block[0] == block[BLOCK - 1] && is_run(block, block[0]) {
                if block[0] != repeated {
                    let Some(number) = number(block[0]) else { return start };
                    (repeated, value) = (block[0], number);
                }
                *slots = [value; BLOCK];
            } else {
                let ahead = block_at(last.min(start + 2 * BLOCK));
                if signed_blocks % RETRY != 0
                    || read_block::<T, true>(block, ahead, slots).is_none()
                {
                    signed_blocks += 1;
                    if read_block::<T, false>(block, ahead, slots).is_none() {
                        return start + read_each(block, slots);
                    }
                }
            }
        }
        if start == last {
            return items.len();
        }
        // The last block overlaps the one before it, which is cheaper than a loop over the rest.
        start = last.min(start + BLOCK);
    }
}

/// Copies items from `start` on, for as long as they are plain numbers that fit. Returns how many
/// it copied; the caller reads the next one through the C API and calls again. It copies none if the
/// sequence no longer has `length` items.
#[inline]
pub fn read_run<T: Element>(
    sequence: &Bound<'_, PyAny>,
    length: usize,
    start: usize,
    out: &mut [T],
) -> usize {
    // SAFETY: reading plain numbers runs no Python code, and it is done only if the layout is known.
    unsafe {
        with_items(
            sequence,
            #[inline(always)]
            |all| match all.get(start..start + out.len()) {
                Some(items) if all.len() == length && pylong::is_readable() => vectorized(
                    #[inline(always)]
                    move || read_blocks(items, out),
                ),
                _ => 0,
            },
        )
    }
}

/// Writes each row's list where `placement` has its one piece. `None` unless every list has that
/// length, and only plain numbers that fit.
///
/// The vectors are chosen once for the whole column, which matters when the rows are short.
pub fn place<T: Element>(
    rows: &[Bound<'_, PyAny>],
    placement: &Placement,
    pad: T,
    out: &mut [T],
) -> Option<()> {
    pylong::is_readable().then_some(())?;
    vectorized(
        #[inline(always)]
        || {
            let mut written = 0;
            for (at, (row, piece)) in rows.iter().zip(placement.pieces()).enumerate() {
                rows.get(at + 1).into_iter().for_each(prefetch);
                fill_inline(&mut out[written..piece.at], pad);
                let slots = &mut out[piece.place()];
                // SAFETY: reading plain numbers runs no Python code, and their layout is known.
                let is_copied = unsafe {
                    with_items(
                        row,
                        #[inline(always)]
                        |items| {
                            items.len() == slots.len() && read_blocks(items, slots) == items.len()
                        },
                    )
                };
                is_copied.then_some(())?;
                written = piece.place().end;
            }
            fill_inline(&mut out[written..], pad);
            Some(())
        },
    )
}

/// Whether every item equals `value`; `None` unless the items are `length` plain integers.
pub fn is_constant(sequence: &Bound<'_, PyAny>, length: usize, value: i64) -> Option<bool> {
    // SAFETY: reading plain numbers runs no Python code, and it is done only if the layout is known.
    unsafe {
        with_items(sequence, |items| {
            let first =
                *items.first().filter(|_| items.len() == length && pylong::is_readable())?;
            let differences = vectorized(
                #[inline(always)]
                || items.iter().fold(0, |all, item| all | (item.addr() ^ first.addr())),
            );
            let distinct = if differences == 0 { &items[..1] } else { items };
            distinct.iter().try_fold(true, |all, &item| Some(all & (number::<i64>(item)? == value)))
        })
    }
}

/// The length of a list or tuple whose first item is an exact `int`.
#[inline(always)]
pub fn length_if_ints(sequence: &Bound<'_, PyAny>) -> Option<usize> {
    // SAFETY: looking at a live item's type runs no Python code.
    unsafe {
        with_items(sequence, |items| {
            (ffi::PyLong_CheckExact(*items.first()?) != 0).then_some(items.len())
        })
    }
}

/// Fetches the pointers that a sequence starts with.
#[inline(always)]
pub fn prefetch(sequence: &Bound<'_, PyAny>) {
    // SAFETY: a prefetch runs no Python code.
    unsafe { with_items(sequence, |items| prefetch::start_of(items.as_ptr())) }
}
