//! Looks in the written columns for padding that the rows brought with them.

use fastcollate_core::element::{DType, Element};
use fastcollate_core::placement::{Piece, Placement};
use fastcollate_core::prepadded::{attended, learnt};

use super::options::{Labels, Task};
use super::placed::Notes;
use crate::output::Output;

/// The columns to look at. Each is left out unless it has one number for each position.
pub struct Written<'a> {
    pub placement: &'a Placement,
    pub ids: Option<&'a Output>,
    pub attention: Option<&'a Output>,
    pub labels: Option<(&'a Output, &'a Placement)>,
}

fn flat<'a>(column: Option<&'a Output>, placement: &Placement) -> Option<&'a Output> {
    column.filter(|column| column.size() == placement.dims().iter().product::<usize>())
}

/// Returns the column if some piece begins or ends with `value`. For rows that came without
/// padding, this is the only check.
fn with_at_an_edge<'a>(
    column: Option<&'a Output>,
    placement: &Placement,
    value: Option<i64>,
) -> Option<&'a Output> {
    let (column, value) = (flat(column, placement)?, value?);
    let places = placement.pieces().iter().map(Piece::place).filter(|place| !place.is_empty());
    let mut edges = places.map(|place| (place.start, place.end - 1));
    let is_found = if column.dtype() == DType::I64 {
        let values = column.written::<i64>();
        edges.any(|(first, last)| (values[first] == value) | (values[last] == value))
    } else {
        edges.any(|(first, last)| [first, last].iter().any(|&at| column.integer(at) == Some(value)))
    };
    is_found.then_some(column)
}

impl Written<'_> {
    pub fn inspect(&self, pad_id: Option<i64>, task: &Task, notes: &mut Notes) {
        let attention = with_at_an_edge(self.attention, self.placement, Some(0));
        let attends = |at| attention.is_none_or(|mask| mask.integer(at) != Some(0));
        notes.came_padded = attention.is_some();
        if let Some(ids) = with_at_an_edge(self.ids, self.placement, pad_id) {
            notes.attended = attended(self.placement, |at| ids.integer(at) == pad_id, attends);
        }

        let Some((labels, places)) = self.labels else { return };
        let ignore = i64::from_scalar(task.label_pad);
        if task.labels == Labels::Compared || flat(Some(labels), places).is_none() {
            return;
        }
        if notes.came_padded && places.pieces() == self.placement.pieces() {
            // Labels that are not known to be per token may lie beside the ids by chance. They
            // count only where they are the very id that the mask hides.
            let ids = flat(self.ids, self.placement);
            let is_copy = |at| ids.is_some_and(|ids| ids.integer(at) == labels.integer(at));
            let is_label = |at| {
                labels.integer(at) != ignore && (task.labels == Labels::PerToken || is_copy(at))
            };
            notes.learnt = learnt(places, |at| !attends(at) && is_label(at)).map(|row| (row, true));
        }
        // Other labels are classes, and one of those may well have the pad token's number.
        let are_ids = matches!(task.labels, Labels::Sequence | Labels::Decoded) && pad_id != ignore;
        if notes.learnt.is_none()
            && are_ids
            && with_at_an_edge(Some(labels), places, pad_id).is_some()
        {
            notes.learnt = attended(places, |at| labels.integer(at) == pad_id, |_| true);
        }
    }
}
