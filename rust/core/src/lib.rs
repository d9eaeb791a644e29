//! The kernels of fastcollate. They know nothing of Python, and write into the caller's slices.
//!
//! A *row* is one example, a *column* one key across rows, and a *cell* one row's value in one
//! column. A batch's *width* is its padded length.

#![forbid(unsafe_code)]

pub mod batch_contents;
pub mod boundaries;
pub mod columns;
pub mod compact;
pub mod convert;
pub mod documents;
pub mod element;
pub mod error;
pub mod flat;
pub mod mask;
pub mod media;
pub mod mrope;
pub mod pack;
pub mod placement;
pub mod prepadded;
pub mod rng;
pub mod shape;
pub mod simd;
pub mod treatment;
pub mod typing;
pub mod width;

pub use error::{Error, Result};
