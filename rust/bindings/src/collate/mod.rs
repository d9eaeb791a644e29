//! The entry points that turn rows into columns, one file each, and the options that they share.

mod boundaries;
pub mod choices;
mod documents;
pub mod flatten;
mod joined;
mod options;
pub mod padding;
pub mod plain;
pub mod preference;
mod rules;
pub mod sft;
pub mod stack;
mod tokens;
mod usual;

pub use options::WidthOptions;
