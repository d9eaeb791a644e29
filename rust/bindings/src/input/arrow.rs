//! Reads the numbers of an Arrow table in place, as the values that its rows would have in Python.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use fastcollate_core::Error;
use fastcollate_core::element::{DType, Kind, Scalar};
use fastcollate_core::error::try_vec;
use fastcollate_core::typing::Leaf;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use super::arrow_index::{ChunkIndex, ListIndex};
use super::arrow_stream::ArrowTable;
use super::memory::read_number;
use super::value::Value;
use crate::error::Result;
use crate::framework::Framework;

/// One level of one chunk of a column: its lists, or at the bottom its numbers.
pub struct Level {
    items: Items,
    nulls: Option<NullBuffer>,
    /// The framework whose arrays `datasets` would put the numbers in; `None` for lists.
    format: Option<Framework>,
}

enum Items {
    Numbers(Buffer, DType),
    Bools(BooleanBuffer),
    Lists(ListIndex, Arc<Level>),
}

/// Neighbouring items of a level, which make one list.
#[derive(Clone)]
pub struct Run {
    level: Arc<Level>,
    range: Range<usize>,
}

fn dtype_of(data_type: &DataType) -> Option<DType> {
    Some(match data_type {
        DataType::Int8 => DType::I8,
        DataType::Int16 => DType::I16,
        DataType::Int32 => DType::I32,
        DataType::Int64 => DType::I64,
        DataType::UInt8 => DType::U8,
        DataType::UInt16 => DType::U16,
        DataType::UInt32 => DType::U32,
        DataType::UInt64 => DType::U64,
        DataType::Float16 => DType::F16,
        DataType::Float32 => DType::F32,
        DataType::Float64 => DType::F64,
        _ => return None,
    })
}

impl Level {
    /// `data` has passed validation, so its buffers are aligned and its offsets are in bounds.
    fn new(data: &ArrayData, format: Option<Framework>) -> Option<Self> {
        let (start, len) = (data.offset(), data.len());
        let buffer = || data.buffers().first().cloned();
        let items = if let Some((lists, items)) = ListIndex::new(data) {
            Items::Lists(lists, Arc::new(Self::new(items, format)?))
        } else if data.data_type() == &DataType::Boolean {
            Items::Bools(BooleanBuffer::new(buffer()?, start, len))
        } else {
            let dtype = dtype_of(data.data_type())?;
            let first = if len == 0 { 0 } else { start * dtype.size() };
            Items::Numbers(buffer()?.slice_with_length(first, len * dtype.size()), dtype)
        };
        let nulls = data.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
        Some(Self { items, nulls, format })
    }

    /// Each of `ranges` is a list of the aligned numbers in `values`, and reads as an int64 array.
    pub fn slices(values: Buffer, dtype: DType, ranges: Vec<Range<usize>>) -> Self {
        let level = |items| Self { items, nulls: None, format: Some(Framework::NumPy) };
        let lists = ListIndex::of_ranges(ranges, values.len() / dtype.size());
        level(Items::Lists(lists, Arc::new(level(Items::Numbers(values, dtype)))))
    }

    /// `None` if the data has changed since it was checked.
    fn value<'py>(&self, at: usize, is_cell: bool) -> Option<Value<'py>> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(at)) {
            return Some(Value::None);
        }
        let number = |value: Scalar| Some(Value::Number(value, self.leaf(value.kind(), is_cell)));
        match &self.items {
            Items::Numbers(bytes, dtype) => {
                number(read_number(&bytes[at * dtype.size()..][..dtype.size()], *dtype))
            }
            Items::Bools(bits) => number(Scalar::Bool(bits.value(at))),
            Items::Lists(lists, level) => {
                Some(Value::Arrow(Run { level: level.clone(), range: lists.items_of(at)? }))
            }
        }
    }

    fn leaf(&self, kind: Kind, is_cell: bool) -> Leaf {
        let dtype = match kind {
            Kind::Bool => DType::Bool,
            Kind::Int => DType::I64,
            Kind::Float => DType::F32,
        };
        match self.format {
            None => Leaf::Python(kind),
            Some(Framework::Torch) => Leaf::Tensor(dtype),
            Some(_) if is_cell => Leaf::NumPyScalar(dtype),
            Some(_) => Leaf::Array(dtype),
        }
    }
}

impl Run {
    pub fn length(&self) -> usize {
        self.range.len()
    }

    pub fn is_array(&self) -> bool {
        self.level.format.is_some()
    }

    pub fn item<'py>(&self, at: usize) -> Option<Value<'py>> {
        (at < self.length()).then(|| self.level.value(self.range.start + at, false))?
    }

    /// What the items would come in, if they are numbers. Unlike `item`, it reads none of them.
    pub fn leaf(&self) -> Option<Leaf> {
        let Items::Numbers(_, dtype) = self.level.items else { return None };
        self.level.nulls.is_none().then(|| self.level.leaf(dtype.kind(), false))
    }

    /// The items' bytes, if they are all numbers.
    pub fn bytes(&self) -> Option<(&[u8], DType)> {
        let Items::Numbers(bytes, dtype) = &self.level.items else { return None };
        let has_nulls =
            |nulls: &NullBuffer| nulls.slice(self.range.start, self.length()).null_count() > 0;
        let place = self.range.start * dtype.size()..self.range.end * dtype.size();
        (!self.level.nulls.as_ref().is_some_and(has_nulls)).then(|| (&bytes[place], *dtype))
    }
}

/// A table of numbers and lists of numbers, checked once and then read a batch at a time.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct ArrowNumbers {
    index: ChunkIndex,
    /// For each column, its chunks.
    columns: Vec<Vec<Level>>,
}

#[pymethods]
impl ArrowNumbers {
    #[new]
    fn new(table: &Bound<'_, PyAny>, format: Option<Framework>) -> Result<Self> {
        let ArrowTable { schema, batches } = ArrowTable::import(table)?;
        let chunks = |(at, field): (usize, &Arc<arrow_schema::Field>)| {
            let levels =
                batches.iter().map(|batch| Level::new(&batch.column(at).to_data(), format));
            let problem =
                || Error::column(field.name(), format!("{} is not numbers", field.data_type()));
            levels.collect::<Option<Vec<_>>>().ok_or_else(problem)
        };
        let columns = schema
            .fields()
            .iter()
            .enumerate()
            .map(chunks)
            .collect::<std::result::Result<_, _>>()?;
        Ok(Self { index: ChunkIndex::new(batches.iter().map(RecordBatch::num_rows))?, columns })
    }
}

impl ArrowNumbers {
    /// A table of one chunk, whose columns each have so many `rows`.
    pub fn of_columns(columns: Vec<Level>, rows: usize) -> Result<Self> {
        let columns = columns.into_iter().map(|level| vec![level]).collect();
        Ok(Self { index: ChunkIndex::new(std::iter::once(rows))?, columns })
    }

    pub fn cells<'py>(&self, column: usize, rows: &[i64]) -> Result<Vec<Value<'py>>> {
        let chunks =
            self.columns.get(column).ok_or_else(|| PyIndexError::new_err("no such column"))?;
        let mut cells = try_vec(rows.len())?;
        let changed = || Error::Batch("the Arrow data changed after it was opened".into());
        for &row in rows {
            let no_row = || PyIndexError::new_err(format!("the table has no row {row}"));
            let (chunk, at) = self.index.locate(row).ok_or_else(no_row)?;
            cells.push(chunks[chunk].value(at, true).ok_or_else(changed)?);
        }
        Ok(cells)
    }
}
