//! Groups rows by length.

use super::{PackError, try_with_capacity};

/// All the rows of one length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub length: u32,
    pub rows: u32,
}

pub struct Histogram {
    /// The lengths that occur, shortest first.
    pub classes: Vec<Class>,
    pub queues: Queues,
}

/// The rows of each class in ascending order, as linked lists. Unlike a counting sort, these are
/// written in one sweep, and read near one moving place, so they stay in the cache.
pub struct Queues {
    /// The first row of each class.
    heads: Vec<u32>,
    /// For each row, the next one of its class.
    next: Vec<u32>,
}

impl Queues {
    /// Takes the first row of a class, which must have one left.
    pub fn pop(&mut self, class: usize) -> u32 {
        let row = self.heads[class];
        self.heads[class] = self.next[row as usize];
        row
    }
}

impl Histogram {
    /// There must be fewer than 2^32 lengths.
    pub fn new(lengths: &[u32]) -> Result<Self, PackError> {
        let longest = lengths.iter().copied().max().unwrap_or(0) as usize;
        // A table with a slot for every length is faster, but must not outgrow the rows.
        if longest / 2 <= lengths.len() {
            Self::by_counting(lengths, longest)
        } else {
            Self::by_sorting(lengths)
        }
    }

    fn by_counting(lengths: &[u32], longest: usize) -> Result<Self, PackError> {
        let mut histogram = Self::with_room(lengths.len(), lengths.len().min(longest + 1))?;
        let mut slots = try_with_capacity(longest + 1)?;
        slots.resize(longest + 1, (0, 0));
        let mut row = u32::try_from(lengths.len()).expect("the row count was checked");
        for (&length, next) in lengths.iter().zip(&mut histogram.queues.next).rev() {
            row -= 1;
            let (rows, head) = &mut slots[length as usize];
            *rows += 1;
            *next = std::mem::replace(head, row);
        }
        for ((rows, head), length) in slots.into_iter().zip(0..).filter(|((rows, _), _)| *rows > 0)
        {
            histogram.classes.push(Class { length, rows });
            histogram.queues.heads.push(head);
        }
        Ok(histogram)
    }

    fn by_sorting(lengths: &[u32]) -> Result<Self, PackError> {
        let mut histogram = Self::with_room(lengths.len(), lengths.len())?;
        let mut sorted = try_with_capacity(lengths.len())?;
        sorted.extend(lengths.iter().copied().zip(0..=u32::MAX));
        sorted.sort_unstable_by_key(|&(length, row)| u64::from(length) << 32 | u64::from(row));

        let mut previous = 0;
        for (length, row) in sorted {
            if let Some(class) = histogram.classes.last_mut().filter(|last| last.length == length) {
                class.rows += 1;
                histogram.queues.next[previous] = row;
            } else {
                histogram.classes.push(Class { length, rows: 1 });
                histogram.queues.heads.push(row);
            }
            previous = row as usize;
        }
        Ok(histogram)
    }

    fn with_room(rows: usize, classes: usize) -> Result<Self, PackError> {
        let mut next = try_with_capacity(rows)?;
        next.resize(rows, 0);
        let queues = Queues { heads: try_with_capacity(classes)?, next };
        Ok(Self { classes: try_with_capacity(classes)?, queues })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counting_and_sorting_agree() {
        let lengths = [5, 0, 2, 5, 2, 5];
        let expected = [(0, 1), (2, 2), (5, 3)].map(|(length, rows)| Class { length, rows });
        for histogram in [Histogram::by_counting(&lengths, 5), Histogram::by_sorting(&lengths)] {
            let Histogram { classes, mut queues } = histogram.unwrap();
            assert_eq!(classes, expected);
            assert_eq!([0, 1, 1, 2, 2, 2].map(|class| queues.pop(class)), [1, 2, 4, 0, 3, 5]);
        }
    }
}
