//! Makes the columns of a batch.

pub mod buffer;
mod dense;
mod to_numpy;

pub use buffer::Buffer;
pub use dense::{Dense, misfit};
pub use to_numpy::Output;
