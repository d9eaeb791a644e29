//! What a part costs, in time or in memory. Only the ratios between the fields matter.

/// The width of a line, and that of the encoder's output which a decoder's line attends to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub context: usize,
}

impl Size {
    pub fn covering(self, other: Self) -> Self {
        Self { width: self.width.max(other.width), context: self.context.max(other.context) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Price {
    /// For each call of the model, however small.
    pub part: f64,
    /// For each position, padding too.
    pub token: f64,
    /// For each query and key, masked or not.
    pub pair: f64,
    /// For each position of the encoder's output.
    pub context: f64,
}

#[expect(clippy::cast_precision_loss, reason = "a price is an estimate")]
impl Price {
    pub(super) fn of_lines(&self, lines: usize, size: Size) -> f64 {
        let (width, context) = (size.width as f64, size.context as f64);
        let line = width * (self.token + self.pair * (width + context)) + self.context * context;
        lines as f64 * line
    }

    /// Of parts with so many lines of such a size.
    pub(super) fn of(&self, parts: &[(usize, Size)]) -> f64 {
        parts.iter().map(|&(lines, size)| self.part + self.of_lines(lines, size)).sum()
    }
}
