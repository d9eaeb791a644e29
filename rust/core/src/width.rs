//! How wide a batch is.

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Padding {
    Off,
    Longest,
    To(usize),
    Buckets(Vec<usize>),
    /// Exactly this, with no rounding.
    Capacity(usize),
}

#[derive(Clone, Debug)]
pub struct Width {
    pub padding: Padding,
    pub multiple_of: usize,
}

impl Width {
    pub const LONGEST: Self = Self { padding: Padding::Longest, multiple_of: 1 };

    /// The width for rows of these lengths, which is never less than the longest of them.
    pub fn of(&self, column: &str, lengths: impl Iterator<Item = usize> + Clone) -> Result<usize> {
        let first = lengths.clone().next().unwrap_or(0);
        let longest = lengths.clone().max().unwrap_or(0);
        let refuse = |is_bad: &dyn Fn(usize) -> bool, problem: String| {
            let (row, length) = lengths.clone().enumerate().find(|&(_, n)| is_bad(n))?;
            Some(Error::cell(row, column, format!("{length} values, {problem}")))
        };
        let rounded = |width: usize| {
            width.checked_next_multiple_of(self.multiple_of.max(1)).unwrap_or(usize::MAX)
        };
        let is_even = || lengths.clone().all(|length| length == first);
        let (width, refusal) = match &self.padding {
            Padding::Longest => (rounded(longest), None),
            Padding::Off if is_even() => (first, None),
            Padding::Off => {
                let problem = format!("but row 0 has {first} and padding is off; set padding=True");
                (first, refuse(&|n| n != first, problem))
            }
            // Rows of one length above `max_length` make a batch in transformers too.
            &Padding::To(limit) if longest <= rounded(limit) || is_even() => {
                (rounded(limit).max(longest), None)
            }
            &Padding::To(limit) => {
                let problem =
                    format!("more than max_length={limit}; raise it, or set truncation=True");
                (longest, refuse(&|n| n > rounded(limit), problem))
            }
            &Padding::Capacity(capacity) => {
                let problem =
                    || format!("more than capacity={capacity}; raise it, or pack to that length");
                let refusal = (longest > capacity).then(|| refuse(&|n| n > capacity, problem()));
                (capacity, refusal.flatten())
            }
            Padding::Buckets(buckets) => {
                let widths = buckets.iter().map(|&bucket| rounded(bucket));
                if let Some(width) = widths.clone().filter(|&width| width >= longest).min() {
                    (width, None)
                } else {
                    let largest = widths.max().unwrap_or(0);
                    let problem = format!(
                        "more than the largest of pad_to_buckets, {largest}; \
                         add a larger bucket, or truncate the row"
                    );
                    (longest, refuse(&|n| n > largest, problem))
                }
            }
        };
        refusal.map_or(Ok(width), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn width(padding: Padding, multiple_of: usize, lengths: &[usize]) -> Result<usize> {
        Width { padding, multiple_of }.of("ids", lengths.iter().copied())
    }

    #[test]
    fn every_strategy_but_off_rounds_up() {
        assert_eq!(width(Padding::Longest, 8, &[3, 9]), Ok(16));
        assert_eq!(width(Padding::To(10), 8, &[3, 12]), Ok(16));
        assert_eq!(width(Padding::Buckets(vec![64, 10, 4]), 4, &[3, 9]), Ok(12));
        assert_eq!(width(Padding::Off, 8, &[3, 3]), Ok(3));
    }

    #[test]
    fn a_row_that_does_not_fit_is_named() {
        for padding in [Padding::Off, Padding::To(4), Padding::Buckets(vec![2, 4])] {
            let message = width(padding, 1, &[3, 3, 9]).unwrap_err().to_string();
            assert!(message.starts_with("row 2, column 'ids': 9 values"), "{message}");
        }
    }
}
