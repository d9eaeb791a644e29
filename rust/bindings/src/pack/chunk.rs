//! One chunk of an Arrow column, with its types looked up once rather than for each row.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;

use crate::input::prefetch;

pub struct Chunk {
    pub rows: Values,
    /// What the rows hold, if they are lists.
    pub items: Option<Values>,
    bounds: Bounds,
    nulls: Option<NullBuffer>,
}

/// An array to copy from.
pub struct Values {
    pub data: ArrayData,
    /// Its bytes, if it has nothing but numbers.
    pub numbers: Option<Buffer>,
}

enum Bounds {
    Offsets(OffsetBuffer<i32>),
    LargeOffsets(OffsetBuffer<i64>),
    Fixed(usize),
    NotLists,
}

impl Chunk {
    pub fn new(rows: &ArrayRef) -> Self {
        let bounds = match rows.data_type() {
            DataType::List(_) => Bounds::Offsets(rows.as_list().offsets().clone()),
            DataType::LargeList(_) => Bounds::LargeOffsets(rows.as_list().offsets().clone()),
            DataType::FixedSizeList(_, size) => Bounds::Fixed(size.as_usize()),
            _ => Bounds::NotLists,
        };
        let data = rows.to_data();
        let is_list = !matches!(bounds, Bounds::NotLists);
        let items = is_list.then(|| Values::new(data.child_data()[0].clone()));
        Self { rows: Values::new(data), items, bounds, nulls: rows.nulls().cloned() }
    }

    /// Makes ready for [`Self::items_of`].
    #[inline(always)]
    pub fn prefetch(&self, row: usize) {
        match &self.bounds {
            Bounds::Offsets(offsets) => prefetch::line(offsets.as_ptr().wrapping_add(row)),
            Bounds::LargeOffsets(offsets) => prefetch::line(offsets.as_ptr().wrapping_add(row)),
            Bounds::Fixed(_) | Bounds::NotLists => {}
        }
    }

    /// Where a row's items are among those of all the rows, if it is a list.
    #[inline(always)]
    pub fn items_of(&self, row: usize) -> Option<Range<usize>> {
        fn between<T: ArrowNativeType>(offsets: &[T], row: usize) -> Range<usize> {
            offsets[row].as_usize()..offsets[row + 1].as_usize()
        }
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return None;
        }
        match &self.bounds {
            Bounds::Offsets(offsets) => Some(between(offsets, row)),
            Bounds::LargeOffsets(offsets) => Some(between(offsets, row)),
            Bounds::Fixed(size) => Some(row * size..(row + 1) * size),
            Bounds::NotLists => None,
        }
    }
}

impl Values {
    fn new(data: ArrayData) -> Self {
        let width = data.data_type().primitive_width().filter(|_| data.null_count() == 0);
        let numbers = width.map(|width| data.buffers()[0].slice(data.offset() * width));
        Self { data, numbers }
    }
}
