//! Joins rows on lines of about equal length.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Lines, Options, Rows};

/// One for each count of lines that is worth trying. Few lines have less padding, and many lines
/// less attention that is computed only to be masked.
pub fn arrangements(rows: &Rows, options: &Options) -> Vec<Lines> {
    let mut order: Vec<usize> = (0..rows.count()).collect();
    order.sort_by_key(|&row| Reverse(rows.extent(row).len()));
    let most = if options.mask_width.is_some() { order.len() - 1 } else { 1.min(order.len() - 1) };
    let counts = std::iter::successors(Some(1), |count| Some(count + 1 + count / 8));
    counts.take_while(|&count| count <= most).map(|count| dealt(rows, &order, count)).collect()
}

/// Each row in turn goes to the shortest line.
fn dealt(rows: &Rows, order: &[usize], count: usize) -> Lines {
    let mut lines = vec![Vec::new(); count];
    let mut shortest: BinaryHeap<_> = (0..count).map(|line| Reverse((0, line))).collect();
    for &row in order {
        if let Some(mut top) = shortest.peek_mut() {
            let Reverse((length, line)) = &mut *top;
            *length += rows.extent(row).len();
            lines[*line].push(rows.piece(row, 0));
        }
    }
    lines
}
