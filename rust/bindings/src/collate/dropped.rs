//! Finds the columns that a task leaves out or does not read, though they would change a model's
//! output or its loss.

use fastcollate_core::columns::{Role, SHIFT_LABELS, TOKEN_TYPES, foreign_boundaries, role};

use super::token_lengths::TokenLengths;
use crate::input::table::{Column, Content, Table};

/// Whether leaving this column out may change the model's output or its loss.
///
/// A column that can't be read does not count, since transformers never looks at it either.
pub fn matters(column: &Column<'_>, tokens: &TokenLengths) -> bool {
    let numbers = || match column.content() {
        Ok(Content::Numbers(cells)) => Some(cells),
        _ => None,
    };
    match role(&column.name) {
        _ if column.is_blank() || column.is_text() => false,
        Some(Role::LossMask) => true,
        Some(_) if column.name == SHIFT_LABELS => true,
        Some(_) if column.name == TOKEN_TYPES => numbers().is_some_and(|mut types| {
            let mut scratch = Vec::new();
            let is_used = |values: &[i64]| values.iter().fold(0, |all, value| all | value) != 0;
            tokens.squeeze_batch_axis(&mut types, true).is_ok()
                && (0..types.shapes.len())
                    .any(|row| types.integers(row, &mut scratch).is_ok_and(is_used))
        }),
        Some(_) => false,
        // Images and the like have several axes. A single number is an id, a length or a score.
        None => numbers().is_some_and(|cells| {
            tokens.is_aligned(&cells) || cells.shapes.iter().any(|shape| shape.depth() > 1)
        }),
    }
}

/// The name of a column that marks some row as a pack, in another library's format.
pub fn unread_boundaries(table: &Table<'_>) -> Option<String> {
    let marks_documents = |column: &&Column<'_>| {
        let Some(shows_several) = foreign_boundaries(&column.name) else { return false };
        let (Ok(Content::Numbers(cells)), mut scratch) = (column.content(), Vec::new()) else {
            return false;
        };
        (0..table.rows).any(|row| cells.integers(row, &mut scratch).is_ok_and(shows_several))
    };
    table.columns.iter().find(marks_documents).map(|column| column.name.clone())
}
