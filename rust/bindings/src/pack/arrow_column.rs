//! Copies rows, or pieces of rows, out of the chunks of an Arrow column.

use arrow_buffer::ArrowNativeType;
use arrow_schema::{ArrowError, DataType, Field, FieldRef};
use fastcollate_core::Error;
use fastcollate_core::error::{try_collect, try_vec};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;

use super::chunk::Chunk;
use super::export::ArrowArray;
use super::join::{Part, join};
use crate::error::Result;
use crate::input::arrow_index::ChunkIndex;
use crate::input::arrow_stream::ArrowTable;

/// How many pieces ahead a row's offsets are fetched.
const PIECES_AHEAD: usize = 16;

/// One column of a table, read in place.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct ArrowColumn {
    field: FieldRef,
    chunks: Vec<Chunk>,
    index: ChunkIndex,
}

#[pymethods]
impl ArrowColumn {
    /// `table` has just this column.
    #[new]
    fn new(table: &Bound<'_, PyAny>) -> Result<Self> {
        let table = ArrowTable::import(table)?;
        let [field] = &table.schema.fields()[..] else {
            return Err(PyValueError::new_err("expected a table of one column").into());
        };
        let chunks =
            try_collect(table.batches.iter().map(|batch| Chunk::new(batch.column(0).to_data())))?;
        let index = ChunkIndex::new(table.batches.iter().map(arrow_array::RecordBatch::num_rows))?;
        Ok(Self { field: field.clone(), chunks, index })
    }

    /// The number of items in each row, or -1 for a row that is not a list.
    fn lengths<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyArray1<i64>>> {
        let mut lengths = try_vec(self.index.rows())?;
        for chunk in &self.chunks {
            py.check_signals()?;
            lengths.extend((0..chunk.rows.data.len()).map(|row| {
                chunk.items_of(row).and_then(|(_, items)| items.len().try_into().ok()).unwrap_or(-1)
            }));
        }
        Ok(lengths.into_pyarray(py))
    }

    /// The value of each of `rows`.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn take_rows(&self, py: Python<'_>, rows: PyReadonlyArray1<i64>) -> Result<ArrowArray> {
        let parts = rows.as_slice()?.iter().map(|&row| {
            let (chunk, row) = self.locate(row)?;
            Some((&chunk.rows, row..row + 1))
        });
        self.copy(py, &self.field, parts)
    }

    /// `lengths[i]` items of the row `rows[i]` from `starts[i]` on, for every `i`, end to end.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn take_tokens(
        &self,
        py: Python<'_>,
        rows: PyReadonlyArray1<i64>,
        starts: PyReadonlyArray1<u64>,
        lengths: PyReadonlyArray1<u32>,
    ) -> Result<ArrowArray> {
        let field = item_field(&self.field).ok_or_else(|| self.out_of_range())?;
        let rows = rows.as_slice()?;
        let pieces = rows.iter().zip(starts.as_slice()?).zip(lengths.as_slice()?);
        let parts = pieces.enumerate().map(|(at, ((&row, &start), &length))| {
            if let Some((chunk, row)) =
                rows.get(at + PIECES_AHEAD).and_then(|&row| self.locate(row))
                && let Some((index, _)) = &chunk.lists
            {
                index.prefetch(row);
            }
            let (chunk, row) = self.locate(row)?;
            let (items, tokens) = chunk.items_of(row)?;
            let start = tokens.start.checked_add(start.to_usize()?)?;
            let end = start.checked_add(length as usize).filter(|&end| end <= tokens.end)?;
            Some((items, start..end))
        });
        self.copy(py, field, parts)
    }
}

impl ArrowColumn {
    /// The chunk that holds a row, and the row's place in it.
    #[inline(always)]
    fn locate(&self, row: i64) -> Option<(&Chunk, usize)> {
        self.index.locate(row).map(|(chunk, row)| (&self.chunks[chunk], row))
    }

    fn copy<'a>(
        &self,
        py: Python<'_>,
        field: &FieldRef,
        found: impl ExactSizeIterator<Item = Option<Part<'a>>>,
    ) -> Result<ArrowArray> {
        let mut parts = try_vec(found.len())?;
        for part in found {
            parts.push(part.ok_or_else(|| self.out_of_range())?);
        }
        match py.detach(|| join(field.data_type(), &parts)) {
            Ok(data) => Ok(ArrowArray { field: field.clone(), data }),
            Err(ArrowError::MemoryError(message)) => Err(PyMemoryError::new_err(message).into()),
            Err(error) => {
                let problem =
                    format!("its values can't be joined ({error}); remove it before packing");
                Err(Error::column(self.field.name(), problem).into())
            }
        }
    }

    fn out_of_range(&self) -> PyErr {
        PyIndexError::new_err(format!("column '{}' has no such row or token", self.field.name()))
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
