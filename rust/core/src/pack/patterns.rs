//! A plan for a histogram: which lengths go together, before any row is chosen.

use std::ops::Range;

use crate::Result;
use crate::error::{try_push, try_reserve};

/// One way to fill a pack, and the number of packs that are filled so.
pub struct Pattern {
    /// Where [`Patterns::classes`] lists the class of each row of the pack.
    pub rows: Range<usize>,
    pub packs: u32,
}

#[derive(Default)]
pub struct Patterns {
    pub patterns: Vec<Pattern>,
    /// Positions in the histogram. No more than there are rows, as every pattern is used.
    pub classes: Vec<u32>,
}

/// Some rows of one class, side by side in a pack.
#[derive(Clone, Copy)]
pub struct Run {
    pub class: u32,
    pub rows: u32,
}

impl Patterns {
    pub fn push(&mut self, runs: &[Run], packs: u32) -> Result<()> {
        let start = self.classes.len();
        let rows = runs.iter().map(|run| run.rows as usize).sum();
        try_reserve(&mut self.classes, rows)?;
        for run in runs {
            self.classes.extend(std::iter::repeat_n(run.class, run.rows as usize));
        }
        try_push(&mut self.patterns, Pattern { rows: start..start + rows, packs })
    }

    pub fn packs(&self) -> usize {
        self.patterns.iter().map(|pattern| pattern.packs as usize).sum()
    }
}
