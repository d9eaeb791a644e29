//! One chunk of an Arrow column, with its types looked up once rather than for each row.

use std::ops::Range;

use arrow_buffer::Buffer;
use arrow_data::ArrayData;

use crate::input::arrow_index::ListIndex;

pub struct Chunk {
    pub rows: Values,
    /// What the rows hold, if they are lists.
    pub lists: Option<(ListIndex, Values)>,
}

/// An array to copy from.
pub struct Values {
    pub data: ArrayData,
    /// Its bytes, if it has nothing but numbers.
    pub numbers: Option<Buffer>,
}

impl Chunk {
    pub fn new(data: ArrayData) -> Self {
        let lists = ListIndex::new(&data).map(|(index, items)| (index, Values::new(items.clone())));
        Self { rows: Values::new(data), lists }
    }

    /// The items of all the rows, and where this row's are among them, if it is a list.
    #[inline(always)]
    pub fn items_of(&self, row: usize) -> Option<(&Values, Range<usize>)> {
        let (index, items) = self.lists.as_ref().filter(|_| !self.rows.data.is_null(row))?;
        Some((items, index.items_of(row)?))
    }
}

impl Values {
    fn new(data: ArrayData) -> Self {
        let width = data.data_type().primitive_width().filter(|_| data.null_count() == 0);
        let numbers = width.map(|width| data.buffers()[0].slice(data.offset() * width));
        Self { data, numbers }
    }
}
