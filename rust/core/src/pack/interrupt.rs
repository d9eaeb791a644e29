//! Lets the caller stop a long search, as on Ctrl-C.

use crate::{Error, Result};

/// A step takes nanoseconds, so this is a millisecond of work or so.
pub(super) const STEPS_BETWEEN_ASKS: usize = 1 << 15;

/// Counts steps of work, and now and then asks the caller whether to stop.
pub struct Interrupt<'a> {
    should_stop: &'a mut dyn FnMut() -> bool,
    steps: usize,
}

impl<'a> Interrupt<'a> {
    pub fn new(should_stop: &'a mut dyn FnMut() -> bool) -> Self {
        Self { should_stop, steps: 0 }
    }

    #[inline]
    pub(super) fn count(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        if self.steps < STEPS_BETWEEN_ASKS {
            return Ok(());
        }
        self.steps = 0;
        if (self.should_stop)() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Runs `work` on `values` a block at a time, so that a tight loop needn't count its steps.
    #[inline]
    pub(super) fn in_blocks<T>(&mut self, values: &[T], mut work: impl FnMut(&[T])) -> Result<()> {
        values.chunks(STEPS_BETWEEN_ASKS).try_for_each(|block| {
            work(block);
            self.count(block.len())
        })
    }
}
