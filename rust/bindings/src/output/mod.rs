//! Makes the columns of a batch.

mod array;
pub mod buffer;
mod dense;

pub use array::Output;
pub use buffer::Buffer;
pub use dense::{Dense, misfit};
