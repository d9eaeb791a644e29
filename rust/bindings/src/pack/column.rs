//! Copies rows, or pieces of rows, out of the chunks of an Arrow column.

use std::collections::HashMap;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::ArrowNativeType;
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field, FieldRef};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;

use super::buffer::output_buffer;
use super::export::ArrowArray;
use super::join::join;
use super::plan::to_python;
use crate::input::arrow_stream::ArrowTable;

/// One column of a table, read in place.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct ArrowColumn {
    field: FieldRef,
    chunks: Vec<Chunk>,
}

struct Chunk {
    /// The numbers of its rows in the column.
    numbers: Range<usize>,
    rows: ArrayRef,
    /// The same rows, in the form that is copied from. If they are lists, its child has the items.
    data: ArrayData,
}

/// Some neighbouring values in one chunk.
struct Span {
    chunk: usize,
    values: Range<usize>,
}

#[pymethods]
impl ArrowColumn {
    /// `table` has just this column.
    #[new]
    fn new(table: &Bound<'_, PyAny>) -> PyResult<Self> {
        let table = ArrowTable::import(table)?;
        let [field] = &table.schema.fields()[..] else {
            return Err(PyValueError::new_err("expected a table of one column"));
        };
        let mut end = 0;
        let chunks = table.batches.iter().map(|batch| {
            let rows = batch.column(0).clone();
            end += rows.len();
            Chunk { numbers: end - rows.len()..end, data: rows.to_data(), rows }
        });
        Ok(Self { field: field.clone(), chunks: chunks.collect() })
    }

    /// The number of items in each row, or -1 for a row that is not a list.
    fn lengths<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let rows = self.chunks.iter().map(|chunk| chunk.rows.len()).sum();
        let mut lengths = output_buffer(rows).map_err(to_python)?;
        for chunk in &self.chunks {
            lengths.extend((0..chunk.rows.len()).map(|row| {
                chunk.tokens_of(row).and_then(|tokens| tokens.len().try_into().ok()).unwrap_or(-1)
            }));
        }
        Ok(lengths.into_pyarray(py))
    }

    /// The value of each of `rows`.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn take_rows(&self, py: Python<'_>, rows: PyReadonlyArray1<i64>) -> PyResult<ArrowArray> {
        let mut recent = 0;
        let spans = rows.as_slice()?.iter().map(|&row| {
            let (chunk, row) = self.locate(row, &mut recent)?;
            Some(Span { chunk, values: row..row + 1 })
        });
        self.copy(py, &self.field, spans, |rows| rows)
    }

    /// `lengths[i]` items of the row `rows[i]` from `starts[i]` on, for every `i`, end to end.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn take_tokens(
        &self,
        py: Python<'_>,
        rows: PyReadonlyArray1<i64>,
        starts: PyReadonlyArray1<u64>,
        lengths: PyReadonlyArray1<u32>,
    ) -> PyResult<ArrowArray> {
        let field = item_field(&self.field).ok_or_else(|| self.out_of_range())?;
        let pieces = rows.as_slice()?.iter().zip(starts.as_slice()?).zip(lengths.as_slice()?);
        let mut recent = 0;
        let spans = pieces.map(|((&row, &start), &length)| {
            let (chunk, row) = self.locate(row, &mut recent)?;
            let tokens = self.chunks[chunk].tokens_of(row)?;
            let start = tokens.start.checked_add(start.to_usize()?)?;
            let end = start.checked_add(length as usize).filter(|&end| end <= tokens.end)?;
            Some(Span { chunk, values: start..end })
        });
        self.copy(py, field, spans, |lists| &lists.child_data()[0])
    }
}

impl ArrowColumn {
    /// The chunk that holds a row, and the row's place in it. The `recent` chunk is tried first.
    fn locate(&self, row: i64, recent: &mut usize) -> Option<(usize, usize)> {
        let row = usize::try_from(row).ok()?;
        if !self.chunks.get(*recent)?.numbers.contains(&row) {
            *recent = self.chunks.partition_point(|chunk| chunk.numbers.end <= row);
        }
        Some((*recent, row - self.chunks.get(*recent)?.numbers.start))
    }

    /// Joins spans of the arrays that `values_of` picks from the chunks.
    fn copy(
        &self,
        py: Python<'_>,
        field: &FieldRef,
        spans: impl Iterator<Item = Option<Span>>,
        values_of: fn(&ArrayData) -> &ArrayData,
    ) -> PyResult<ArrowArray> {
        // Only the chunks in use become sources, so a call's cost doesn't grow with the dataset.
        let mut source_of_chunk = HashMap::new();
        let mut recent = None;
        let mut sources = Vec::new();
        let mut parts = output_buffer(spans.size_hint().0).map_err(to_python)?;
        for span in spans {
            let Span { chunk, values } = span.ok_or_else(|| self.out_of_range())?;
            let source = match recent {
                Some((recent_chunk, source)) if recent_chunk == chunk => source,
                _ => *source_of_chunk.entry(chunk).or_insert(sources.len()),
            };
            recent = Some((chunk, source));
            if source == sources.len() {
                sources.push(values_of(&self.chunks[chunk].data));
            }
            parts.push((source, values));
        }
        match py.detach(|| join(field.data_type(), &sources, &parts)) {
            Ok(data) => Ok(ArrowArray { field: field.clone(), data }),
            Err(ArrowError::MemoryError(message)) => Err(PyMemoryError::new_err(message)),
            Err(error) => Err(PyValueError::new_err(format!(
                "column '{}': its values can't be joined ({error}); remove it before packing",
                self.field.name()
            ))),
        }
    }

    fn out_of_range(&self) -> PyErr {
        PyIndexError::new_err(format!("column '{}' has no such row or token", self.field.name()))
    }
}

impl Chunk {
    /// Where a row's items are among those of all the rows.
    fn tokens_of(&self, row: usize) -> Option<Range<usize>> {
        fn between<T: ArrowNativeType>(offsets: &[T], row: usize) -> Range<usize> {
            offsets[row].as_usize()..offsets[row + 1].as_usize()
        }
        match self.rows.data_type() {
            _ if self.rows.is_null(row) => None,
            DataType::List(_) => Some(between(self.rows.as_list::<i32>().offsets(), row)),
            DataType::LargeList(_) => Some(between(self.rows.as_list::<i64>().offsets(), row)),
            DataType::FixedSizeList(_, size) => {
                Some(row * size.as_usize()..(row + 1) * size.as_usize())
            }
            _ => None,
        }
    }
}

fn item_field(field: &Field) -> Option<&FieldRef> {
    match field.data_type() {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Some(item)
        }
        _ => None,
    }
}
