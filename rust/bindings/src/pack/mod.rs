//! Packing: plans that go to NumPy, and copies from Arrow to Arrow.

mod buffer;
mod column;
mod export;
mod join;
mod plan;
mod positions;

pub use column::ArrowColumn;
pub use plan::{plan_packs, plan_pieces};
pub use positions::pack_positions;
