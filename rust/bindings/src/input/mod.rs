//! Reads rows as users have them.
//!
//! A [`table::Table`] sorts the rows into [`column::Column`]s, [`cells::Cells`] finds the shape and type of
//! each cell of one column, and [`copy`] moves a cell's numbers into the output.

pub mod array;
pub mod arrow;
pub mod arrow_index;
pub mod arrow_stream;
pub mod cells;
pub mod column;
pub mod container;
pub mod copy;
pub mod flat;
mod imported;
mod in_place;
mod libtorch;
pub mod mapped_file;
mod memory;
mod missing;
pub mod prefetch;
mod pydict;
mod pylist;
pub mod pylong;
mod row;
pub mod table;
mod tensor;
pub mod value;
