//! Plans how a model computes a padded batch without its padding and its rows' shared prefixes.

mod group;
mod unique_tokens;

pub use group::{Price, Size, group};
pub use unique_tokens::{Batch, TokenPlan, plan_tokens};
