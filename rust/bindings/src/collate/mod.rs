//! Turns rows into columns: an [`arrangement`] says where each row goes, [`rules`] what becomes of
//! each column, and the result is a [`placed`] batch.

pub mod arrangement;
pub mod attention;
pub mod boundaries;
pub mod choices;
mod dropped;
mod fast_path;
mod job;
pub mod known;
mod labels;
mod media;
pub mod options;
mod per_document;
pub mod place;
pub mod placed;
pub mod plain;
pub mod preference;
mod prepadded;
mod rules;
pub mod stack;
mod token_lengths;
