//! A column of numbers: each cell with its shape, before any is copied.

use std::iter::once_with;
use std::ops::Range;

use fastcollate_core::Error;
use fastcollate_core::element::{Element, Kind, Scalar};
use fastcollate_core::error::try_vec;
use fastcollate_core::flatten::real_runs;
use fastcollate_core::shape::Shape;
use fastcollate_core::typing::Leaf;
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;

use super::copy::{Fault, Leniency, copy, copy_plain};
use super::libtorch::Libtorch;
use super::missing::as_nans;
use super::tensor::Tensor;
use super::value::Value;
use super::{array, prefetch, pylist};
use crate::error::Result;

pub struct Cells<'py> {
    pub name: String,
    pub shapes: Vec<Shape>,
    /// What the cells' first numbers came in, each once, in order of appearance.
    pub leaves: Vec<Leaf>,
    /// What `None` stands for inside a cell.
    pub none: Option<Scalar>,
    values: Vec<Value<'py>>,
    are_ids: bool,
}

/// What a cell turned out to hold.
pub enum Holds<'py> {
    Numbers,
    /// An empty list, which suits a column of any type.
    Nothing,
    Other(Value<'py>),
}

/// Whether a column's lists are meant as numbers even if they start with `None`.
fn is_numeric(name: &str) -> bool {
    matches!(
        name,
        "labels" | "label_ids" | "word_ids" | "token_type_ids" | "position_ids" | "assistant_masks"
    ) || name.ends_with("_mask")
}

/// Whether a column's values index an embedding, so that NaN among them can only be a missing one.
fn are_ids(name: &str) -> bool {
    ["input_ids", "token_type_ids", "position_ids"].iter().any(|ids| name.ends_with(ids))
}

impl<'py> Cells<'py> {
    pub fn new(name: &str, rows: usize) -> Result<Self> {
        // A tokenizer's `word_ids()` has `None` for special tokens.
        let none = (name == "word_ids").then_some(Scalar::Int(-1));
        let (shapes, values) = (try_vec(rows)?, try_vec(rows)?);
        Ok(Self {
            name: name.into(),
            shapes,
            leaves: Vec::new(),
            none,
            values,
            are_ids: are_ids(name),
        })
    }

    /// Adds the next row's cell, as [`Self::push`] does.
    #[inline(always)]
    pub fn push_object(&mut self, object: &Bound<'py, PyAny>) -> Result<Holds<'py>> {
        if self.push_plain(object) { Ok(Holds::Numbers) } else { self.push_other(object) }
    }

    /// Adds the commonest cells at a fraction of the usual cost: a list that starts with an
    /// integer, or a flat array or tensor. False for any other.
    #[inline(always)]
    fn push_plain(&mut self, object: &Bound<'py, PyAny>) -> bool {
        if let Some(length) = pylist::length_if_ints(object) {
            return self
                .push_flat(length, Leaf::Python(Kind::Int), || Value::Items(object.clone()));
        }
        let array = array::as_plain(object);
        // SAFETY: no Python code runs in this function.
        let memory = unsafe {
            match array {
                Some(array) => array::memory(array),
                None => Libtorch::loaded(object.py()).and_then(|torch| torch.memory(object)),
            }
        };
        let Some(memory) = memory.filter(|_| self.none.is_none()) else { return false };
        let (length, dtype) = (memory.flat_length().unwrap_or(0), memory.dtype);
        match array {
            Some(array) => self.push_flat(length, Leaf::Array(dtype), || {
                Value::Array(array.clone(), dtype, Leaf::Array(dtype))
            }),
            None => self.push_flat(length, Leaf::Tensor(dtype), || {
                Value::Tensor(Tensor::new(object, dtype, memory.bytes.as_ptr()))
            }),
        }
    }

    #[inline(never)]
    fn push_other(&mut self, object: &Bound<'py, PyAny>) -> Result<Holds<'py>> {
        let value = match Value::of(object) {
            Err(Fault::Missing) if self.none.is_some() => {
                as_nans(object).and_then(|floats| Value::of(&floats))
            }
            value => value,
        };
        let holds = value.and_then(|value| self.push_any(value));
        holds.map_err(|fault| fault.at(self.values.len(), &self.name))
    }

    #[inline(always)]
    fn push_flat(&mut self, length: usize, leaf: Leaf, value: impl FnOnce() -> Value<'py>) -> bool {
        let Some(shape) = Shape::flat(length).filter(|_| length > 0) else { return false };
        self.note(leaf);
        // Unlike `push`, `extend` builds the item in place. Reading back a value that was just
        // written to the stack in parts stalls the CPU.
        self.shapes.extend(once_with(|| shape));
        self.values.extend(once_with(value));
        true
    }

    /// Adds the next row's cell. Its shape is that of its first items; `copy` checks the rest.
    #[inline(always)]
    pub fn push(&mut self, value: &Value<'py>) -> Result<Holds<'py>> {
        if let Value::Arrow(run) = value
            && let Some(leaf) = run.leaf()
            && self.push_flat(run.length(), leaf, || Value::Arrow(run.clone()))
        {
            return Ok(Holds::Numbers);
        }
        self.push_any(value.clone()).map_err(|fault| fault.at(self.values.len(), &self.name))
    }

    #[inline(never)]
    fn push_any(&mut self, mut value: Value<'py>) -> std::result::Result<Holds<'py>, Fault> {
        if self.none.is_some() {
            value = value.without_nans()?;
        }
        let mut shape = Shape::default();
        let holds = self.descend(&value, &mut shape)?;
        self.shapes.push(shape);
        self.values.push(value);
        Ok(holds)
    }

    #[inline]
    fn note(&mut self, leaf: Leaf) {
        if self.leaves.last() != Some(&leaf) && !self.leaves.contains(&leaf) {
            self.leaves.push(leaf);
        }
    }

    fn descend(
        &mut self,
        value: &Value<'py>,
        shape: &mut Shape,
    ) -> std::result::Result<Holds<'py>, Fault> {
        let leaf = match value {
            Value::Number(_, leaf) => *leaf,
            Value::Array(array, _, leaf) => {
                array.shape().iter().try_for_each(|&dim| shape.push(dim)).map_err(Fault::Bad)?;
                // `np.array([])` is float64, which says nothing about the column.
                if leaf.kind() == Kind::Float && array.is_empty() {
                    return Ok(Holds::Nothing);
                }
                *leaf
            }
            Value::Tensor(tensor) => {
                // SAFETY: only the sizes are copied out.
                let dims = unsafe { tensor.memory() }.ok_or_else(Fault::changed)?.dims;
                dims.iter().try_for_each(|&dim| shape.push(dim)).map_err(Fault::Bad)?;
                Leaf::Tensor(tensor.dtype)
            }
            Value::None if shape.depth() > 0 && self.are_ids => Leaf::Python(Kind::Int),
            Value::Items(_) | Value::Arrow(_) => {
                let length = value.length().unwrap_or(0);
                shape.push(length).map_err(Fault::Bad)?;
                return if length == 0 {
                    Ok(Holds::Nothing)
                } else {
                    self.descend(&value.item(0)?, shape)
                };
            }
            // `copy` then reads it as `self.none`, or refuses it.
            Value::None if shape.depth() > 0 && is_numeric(&self.name) => Leaf::Python(Kind::Int),
            Value::None | Value::Other(_) => return Ok(Holds::Other(value.clone())),
        };
        self.note(leaf);
        Ok(Holds::Numbers)
    }

    pub fn kind(&self) -> Kind {
        self.leaves.iter().map(|leaf| leaf.kind()).max().unwrap_or(Kind::Int)
    }

    pub fn lengths(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.shapes.iter().map(Shape::length)
    }

    pub fn is_ragged(&self) -> bool {
        self.shapes.iter().any(|shape| *shape != self.shapes[0])
    }

    /// Refuses cells of more than one dimension.
    pub fn require_flat(&self) -> Result<()> {
        let Some(row) = self.shapes.iter().position(|shape| shape.depth() > 1) else {
            return Ok(());
        };
        let problem = format!(
            "{}, not one sequence; name a tuple's fields with columns=(...), \
             and give choices to DataCollatorForMultipleChoice",
            self.shapes[row]
        );
        Err(Error::cell(row, &self.name, problem).into())
    }

    pub fn is_array(&self, row: usize) -> bool {
        match &self.values[row] {
            Value::Arrow(run) => run.is_array(),
            value => matches!(value, Value::Array(..) | Value::Tensor(_)),
        }
    }

    /// Drops the first axis, of size 1, from the cells that `select` picks.
    pub fn squeeze(&mut self, select: impl Fn(usize, &Shape) -> bool) -> Result<()> {
        for (row, (shape, value)) in self.shapes.iter_mut().zip(&mut self.values).enumerate() {
            if shape.length() == 1 && select(row, shape) {
                *value = value.item(0).map_err(|fault| fault.at(row, &self.name))?;
                *shape = shape.item();
            }
        }
        Ok(())
    }

    /// torch reads a list of one-element tensors as a list of numbers.
    pub fn squeeze_tensors(&mut self) -> Result<()> {
        let are_tensors = self.leaves.iter().all(|leaf| matches!(leaf, Leaf::Tensor(_)));
        if are_tensors && self.shapes.iter().all(|shape| shape.dims().eq([1])) {
            self.squeeze(|_, _| true)?;
        }
        Ok(())
    }

    /// Makes each item of each cell a row of its own. Every cell must have `count` items.
    pub fn split(&self, count: usize) -> Result<Self> {
        let mut parts = Self::new(&self.name, self.values.len().saturating_mul(count))?;
        for (row, value) in self.values.iter().enumerate() {
            for at in 0..count {
                let item =
                    value.item(at).map_err(|fault| fault.at(row * count + at, &self.name))?;
                parts.push(&item)?;
            }
        }
        Ok(parts)
    }

    #[inline(always)]
    pub fn copy<T: Element>(
        &self,
        row: usize,
        take: Range<usize>,
        out: &mut [T],
        leniency: Leniency,
    ) -> std::result::Result<(), Fault> {
        let (value, shape) = (&self.values[row], &self.shapes[row]);
        if shape.depth() != 1 || !copy_plain(value, shape.length(), take.start, out, leniency) {
            copy(value, shape, take, out, leniency)?;
        }
        let is_nan = |value: &T| matches!(value.to_scalar(), Scalar::Float(x) if x.is_nan());
        if T::DTYPE.kind() == Kind::Float && self.are_ids && out.iter().any(is_nan) {
            return Err(Fault::bad("NaN, which is not an id; fill it in, or drop the row"));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn prefetch(&self, row: usize) {
        match &self.values[row] {
            Value::Items(items) => pylist::prefetch(items),
            Value::Array(array, ..) => prefetch::start_of(array::address(array)),
            Value::Tensor(tensor) => prefetch::start_of(tensor.address),
            Value::Arrow(run) => {
                run.bytes().iter().for_each(|(bytes, _)| prefetch::start_of(bytes.as_ptr()));
            }
            _ => {}
        }
    }

    /// A flat cell's integers, in `scratch`.
    pub fn integers<'a>(&self, row: usize, scratch: &'a mut Vec<i64>) -> Result<&'a [i64]> {
        let shape = self.shapes[row];
        if shape.depth() != 1 {
            return Err(Error::cell(
                row,
                &self.name,
                format!("{shape}, not one value for each token"),
            )
            .into());
        }
        if scratch.len() < shape.length() {
            *scratch = try_vec(shape.length())?;
            scratch.resize(shape.length(), 0);
        }
        let out = &mut scratch[..shape.length()];
        let leniency = Leniency { coerces: true, none: self.none };
        self.copy(row, 0..out.len(), out, leniency).map_err(|fault| fault.at(row, &self.name))?;
        Ok(out)
    }

    /// Of an attention mask: the positions from a row's first token to its last, and their count.
    pub fn real_extent(&self, row: usize, scratch: &mut Vec<i64>) -> Result<(Range<usize>, usize)> {
        let runs = real_runs(self.integers(row, scratch)?);
        let join = |(all, count): (Range<usize>, usize), run: Range<usize>| {
            (if count == 0 { run.start } else { all.start }..run.end, count + run.len())
        };
        Ok(runs.fold((0..0, 0), join))
    }
}
