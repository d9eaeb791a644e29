//! Decides which rows share a pack.
//!
//! The heuristics see only the histogram of the lengths, so their cost follows the number of
//! distinct lengths rather than of rows. That leaves time to try two, and keep the better.

mod best_fit;
mod exchange;
mod histogram;
mod interrupt;
mod least_slack;
mod patterns;
mod pieces;
mod plan;
mod stock;

pub use interrupt::Interrupt;
pub use pieces::{Pieces, Strategy};
pub use plan::{Plan, check_length, check_row_count};
