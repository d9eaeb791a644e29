//! The entry points that turn rows into columns, one file each, and the options that they share.

pub mod choices;
pub mod flatten;
mod options;
pub mod padding;
pub mod plain;
mod rules;
pub mod stack;
mod tokens;

pub use options::WidthOptions;
