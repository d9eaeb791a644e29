//! Lets the caller stop a long search, as on Ctrl-C.

use super::PackError;

/// Asking may take Python's lock, so it is done only every few milliseconds of work.
const STEPS_BETWEEN_ASKS: u32 = 1 << 15;

/// Counts steps of work, and now and then asks the caller whether to stop.
pub struct Interrupt<'a> {
    should_stop: &'a mut dyn FnMut() -> bool,
    steps: u32,
}

impl<'a> Interrupt<'a> {
    pub fn new(should_stop: &'a mut dyn FnMut() -> bool) -> Self {
        Self { should_stop, steps: 0 }
    }

    pub(super) fn step(&mut self) -> Result<(), PackError> {
        self.steps = (self.steps + 1) % STEPS_BETWEEN_ASKS;
        if self.steps == 0 && (self.should_stop)() { Err(PackError::Interrupted) } else { Ok(()) }
    }
}
