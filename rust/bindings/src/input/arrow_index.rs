//! Finds a row among a table's chunks, and a list's items among those of its chunk.

use std::ops::Range;

use arrow_buffer::{ArrowNativeType, ScalarBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use fastcollate_core::Result;
use fastcollate_core::error::{try_collect, try_vec};

use super::prefetch;

pub struct ChunkIndex {
    /// The number of each chunk's first row, and then the number of rows.
    starts: Vec<usize>,
    /// The chunk of every `1 << shift`-th row.
    shortcuts: Vec<usize>,
    shift: u32,
}

impl ChunkIndex {
    /// `sizes` has each chunk's number of rows.
    pub fn new(sizes: impl ExactSizeIterator<Item = usize>) -> Result<Self> {
        let (mut starts, mut rows) = (try_vec(sizes.len() + 1)?, 0);
        starts.push(0);
        starts.extend(sizes.map(|size| {
            rows += size;
            rows
        }));
        let shift = (rows / 8).checked_div(starts.len() - 1).unwrap_or(0).max(1).ilog2();
        let chunk_of = |row| starts.partition_point(|&start| start <= row) - 1;
        let shortcuts = try_collect((0..rows).step_by(1 << shift).map(chunk_of))?;
        Ok(Self { starts, shortcuts, shift })
    }

    pub fn rows(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// The chunk that holds a row, and the row's place in it.
    #[inline(always)]
    pub fn locate(&self, row: i64) -> Option<(usize, usize)> {
        let row = usize::try_from(row).ok()?;
        let mut chunk = *self.shortcuts.get(row >> self.shift)?;
        while *self.starts.get(chunk + 1)? <= row {
            chunk += 1;
        }
        Some((chunk, row - self.starts[chunk]))
    }
}

/// Where each list of one array lies among that array's items. It knows nothing of nulls.
pub struct ListIndex {
    bounds: Bounds,
    items: usize,
}

enum Bounds {
    Offsets(ScalarBuffer<i32>),
    LargeOffsets(ScalarBuffer<i64>),
    Fixed { first: usize, size: usize },
    Ranges(Vec<Range<usize>>),
}

impl ListIndex {
    /// The index and the items, if `data` is lists. It has passed validation.
    pub fn new(data: &ArrayData) -> Option<(Self, &ArrayData)> {
        fn offsets<T: ArrowNativeType>(data: &ArrayData) -> Option<ScalarBuffer<T>> {
            // An empty array may have no offsets at all.
            let (first, count) =
                if data.is_empty() { (0, 0) } else { (data.offset(), data.len() + 1) };
            Some(ScalarBuffer::new(data.buffers().first()?.clone(), first, count))
        }
        let bounds = match data.data_type() {
            DataType::List(_) => Bounds::Offsets(offsets(data)?),
            DataType::LargeList(_) => Bounds::LargeOffsets(offsets(data)?),
            DataType::FixedSizeList(_, size) => {
                let size = size.to_usize()?;
                Bounds::Fixed { first: data.offset() * size, size }
            }
            _ => return None,
        };
        let items = data.child_data().first()?;
        Some((Self { bounds, items: items.len() }, items))
    }

    /// Lists that lie anywhere among so many items.
    pub fn of_ranges(ranges: Vec<Range<usize>>, items: usize) -> Self {
        Self { bounds: Bounds::Ranges(ranges), items }
    }

    /// `None` if the offsets have gone out of bounds since they were checked. Arrow's buffers are
    /// meant to be immutable, but may be a NumPy array's or a mapped file's.
    #[inline(always)]
    pub fn items_of(&self, list: usize) -> Option<Range<usize>> {
        fn between<T: ArrowNativeType>(offsets: &[T], list: usize) -> Range<usize> {
            offsets[list].as_usize()..offsets[list + 1].as_usize()
        }
        let range = match &self.bounds {
            Bounds::Offsets(offsets) => between(offsets, list),
            Bounds::LargeOffsets(offsets) => between(offsets, list),
            Bounds::Fixed { first, size } => first + list * size..first + (list + 1) * size,
            Bounds::Ranges(ranges) => ranges[list].clone(),
        };
        (range.start <= range.end && range.end <= self.items).then_some(range)
    }

    /// Makes ready for [`Self::items_of`].
    #[inline(always)]
    pub fn prefetch(&self, list: usize) {
        match &self.bounds {
            Bounds::Offsets(offsets) => prefetch::line(offsets.as_ptr().wrapping_add(list)),
            Bounds::LargeOffsets(offsets) => prefetch::line(offsets.as_ptr().wrapping_add(list)),
            Bounds::Fixed { .. } | Bounds::Ranges(_) => {}
        }
    }
}
