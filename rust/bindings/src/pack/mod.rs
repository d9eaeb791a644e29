//! Packing: plans that go to NumPy, and copies from Arrow to Arrow.

mod arrow_buffers;
mod arrow_column;
mod chunk;
mod export;
mod file;
mod join;
mod plan;
mod positions;

pub use arrow_column::ArrowColumn;
pub use file::reserve_space;
pub use plan::{plan_packs, plan_pieces};
pub use positions::pack_positions;
