//! Copies one cell's numbers into the output, checking every level against the expected shape.
//!
//! Reading an item can run Python code (`__index__`, `__array__`) that changes the rows. So no
//! pointer or length is kept from one item to the next.

use std::ops::Range;

use fastcollate_core::convert::convert;
use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::shape::Shape;
use fastcollate_core::{Error, with_element};
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;

use super::array::with_bytes;
use super::pylist::read_run;
use super::value::Value;
use crate::error::Failure;

/// What is wrong with a cell. The caller knows its row and column.
pub enum Fault {
    /// The output's dtype can't take this value.
    Misfit(Scalar),
    /// Its container marks a value as masked or null.
    Missing,
    Bad(String),
    Python(PyErr),
}

impl From<PyErr> for Fault {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl Fault {
    #[cold]
    pub fn bad(problem: impl Into<String>) -> Self {
        Self::Bad(problem.into())
    }

    pub fn changed() -> Self {
        Self::bad("changed while it was being read")
    }

    #[cold]
    pub fn at(self, row: usize, column: &str) -> Failure {
        match self {
            Self::Misfit(value) => {
                Error::cell(row, column, format!("{value} is not an integer")).into()
            }
            Self::Missing => {
                let problem = "a value is missing (masked or null); fill it in, or drop the row";
                Error::cell(row, column, problem).into()
            }
            Self::Bad(problem) => Error::cell(row, column, problem).into(),
            Self::Python(error) => error.into(),
        }
    }

    fn within(self, at: usize) -> Self {
        match self {
            Self::Bad(problem) => Self::Bad(format!("item {at}: {problem}")),
            other => other,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Leniency {
    /// Whether a number may be stored as a lesser kind that holds it exactly.
    pub coerces: bool,
    /// What `None` stands for, where it is allowed.
    pub none: Option<Scalar>,
}

impl Leniency {
    fn allows<T: Element>(self, kind: Kind) -> bool {
        self.coerces || kind <= T::DTYPE.kind()
    }
}

/// Does what [`copy`] does for the commonest cells, at a fraction of its cost for each cell: a list
/// of plain numbers, or a flat array, tensor or Arrow list. False for any other, and for a fault.
#[inline(always)]
pub fn copy_plain<T: Element>(
    value: &Value<'_>,
    length: usize,
    start: usize,
    out: &mut [T],
    leniency: Leniency,
) -> bool {
    let found = match value {
        Value::Items(items) => {
            return !out.is_empty() && read_run(items, length, start, out) == out.len();
        }
        Value::Arrow(run) => run.bytes(),
        // SAFETY: no Python code runs in this function.
        _ => unsafe { value.memory() }
            .filter(|memory| memory.flat_length() == Some(length))
            .map(|memory| (memory.bytes, memory.dtype)),
    };
    let take = start..start + out.len();
    match found {
        Some((bytes, dtype)) if dtype == T::DTYPE => bytemuck::cast_slice(bytes)
            .get(take)
            .map(|source| out.copy_from_slice(source))
            .is_some(),
        Some((bytes, dtype)) => copy_bytes(bytes, dtype, &take, out, leniency).is_ok(),
        None => false,
    }
}

/// Copies the items `take` of `value`, which should have `shape`, into `out`, which they fill.
#[inline(never)]
pub fn copy<T: Element>(
    value: &Value<'_>,
    shape: &Shape,
    take: Range<usize>,
    out: &mut [T],
    leniency: Leniency,
) -> Result<(), Fault> {
    let is_sequence = shape.depth() > 0;
    match (value, leniency.none) {
        (&Value::Number(number, _), _) | (Value::None, Some(number)) if !is_sequence => {
            let converted = T::from_scalar(number).filter(|_| leniency.allows::<T>(number.kind()));
            out[0] = converted.ok_or(Fault::Misfit(number))?;
            Ok(())
        }
        (Value::Array(array, dtype, _), _) if array.shape().iter().copied().eq(shape.dims()) => {
            let read = |bytes: &[u8]| copy_bytes(bytes, *dtype, &take, out, leniency);
            // SAFETY: the copy runs no Python code.
            unsafe { with_bytes(array, *dtype, read) }?
        }
        // SAFETY: as above.
        (Value::Tensor(tensor), _) => match unsafe { tensor.memory() } {
            Some(memory) if memory.dims.iter().copied().eq(shape.dims()) => {
                copy_bytes(memory.bytes, memory.dtype, &take, out, leniency)
            }
            Some(_) => Err(mismatch(value, shape)),
            None => Err(Fault::changed()),
        },
        (Value::Items(_) | Value::Arrow(_), _)
            if is_sequence && value.length() == Some(shape.length()) =>
        {
            let done = match value {
                Value::Items(items) if shape.depth() == 1 => {
                    read_run(items, shape.length(), take.start, out)
                }
                Value::Arrow(run) if shape.depth() == 1 => match run.bytes() {
                    Some((bytes, dtype)) => return copy_bytes(bytes, dtype, &take, out, leniency),
                    None => 0,
                },
                _ => 0,
            };
            if done == take.len() {
                Ok(())
            } else {
                copy_items(value, shape, take, done, out, leniency)
            }
        }
        _ => Err(mismatch(value, shape)),
    }
}

#[cold]
fn mismatch(value: &Value<'_>, shape: &Shape) -> Fault {
    let expected = if shape.depth() > 0 { shape.to_string() } else { "a number".into() };
    Fault::bad(format!("expected {expected}, found {}", value.describe()))
}

#[inline(never)]
fn copy_bytes<T: Element>(
    bytes: &[u8],
    dtype: DType,
    take: &Range<usize>,
    out: &mut [T],
    leniency: Leniency,
) -> Result<(), Fault> {
    if out.is_empty() {
        return Ok(());
    }
    let start = if take.start == 0 { 0 } else { take.start * (out.len() / take.len()) };
    with_element!(dtype, S => {
        let source: &[S] = bytemuck::cast_slice(bytes);
        let source = source.get(start..start + out.len()).ok_or_else(Fault::changed)?;
        if !leniency.allows::<T>(dtype.kind()) {
            return Err(Fault::Misfit(source[0].to_scalar()));
        }
        convert(source, out).map_err(Fault::Misfit)
    })
}

/// Goes on after `done` items, one at a time wherever they are not plain numbers.
#[inline(never)]
fn copy_items<T: Element>(
    value: &Value<'_>,
    shape: &Shape,
    take: Range<usize>,
    mut done: usize,
    out: &mut [T],
    leniency: Leniency,
) -> Result<(), Fault> {
    let (item, size) = (shape.item(), out.len() / take.len());
    while done < take.len() {
        let (at, slots) = (take.start + done, &mut out[done * size..][..size]);
        value
            .item(at)
            .and_then(|inner| copy(&inner, &item, 0..item.length(), slots, leniency))
            .map_err(|fault| fault.within(at))?;
        if value.length() != Some(shape.length()) {
            return Err(Fault::changed());
        }
        done += 1;
        if let (Value::Items(items), 0) = (value, item.depth()) {
            done += read_run(items, shape.length(), take.start + done, &mut out[done..]);
        }
    }
    Ok(())
}
