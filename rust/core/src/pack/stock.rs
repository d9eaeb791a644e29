//! The rows that have no pack yet, in order of length.

use super::histogram::Class;
use crate::Result;
use crate::error::try_collect;

/// Stands for a class where there is none.
const NONE: u32 = u32::MAX;

/// The classes that have rows left, as a linked list. Classes only ever leave it.
pub struct Stock<'a> {
    classes: &'a [Class],
    entries: Vec<Entry>,
}

struct Entry {
    left: u32,
    /// The next shorter class in stock. From a class that has run out, it skips none that has not.
    shorter: u32,
    longer: u32,
}

/// A class, and how many of its rows are left.
#[derive(Clone, Copy)]
pub struct Item {
    pub class: u32,
    pub length: u32,
    pub left: u32,
}

impl<'a> Stock<'a> {
    /// `classes` are shortest first, and fewer than 2^31.
    pub fn new(classes: &'a [Class]) -> Result<Self> {
        let count = u32::try_from(classes.len()).expect("lengths are distinct and below 2^31");
        let entries = try_collect((0..count).zip(classes).map(|(at, class)| Entry {
            left: class.rows,
            shorter: at.checked_sub(1).unwrap_or(NONE),
            longer: if at + 1 < count { at + 1 } else { NONE },
        }))?;
        Ok(Self { classes, entries })
    }

    pub fn left(&self, class: u32) -> u32 {
        self.entries[class as usize].left
    }

    pub fn longest_within(&mut self, room: u32) -> Option<Item> {
        let last = self.classes.partition_point(|class| class.length <= room).checked_sub(1)?;
        let mut class = u32::try_from(last).ok()?;
        while self.entries.get(class as usize)?.left == 0 {
            // Each walk halves the way past the classes that have run out.
            let mut next = self.entries[class as usize].shorter;
            if let Some(spent) = self.entries.get(next as usize).filter(|entry| entry.left == 0) {
                next = spent.shorter;
                self.entries[class as usize].shorter = next;
            }
            class = next;
        }
        self.item(class)
    }

    pub fn shorter_than(&self, item: Item) -> Option<Item> {
        self.item(self.entries[item.class as usize].shorter)
    }

    pub fn longer_than(&self, item: Item) -> Option<Item> {
        self.item(self.entries[item.class as usize].longer)
    }

    pub fn remove(&mut self, class: u32, rows: u32) {
        let entry = &mut self.entries[class as usize];
        entry.left -= rows;
        if rows > 0 && entry.left == 0 {
            let Entry { shorter, longer, .. } = *entry;
            if let Some(entry) = self.entries.get_mut(shorter as usize) {
                entry.longer = longer;
            }
            if let Some(entry) = self.entries.get_mut(longer as usize) {
                entry.shorter = shorter;
            }
        }
    }

    fn item(&self, class: u32) -> Option<Item> {
        let left = self.entries.get(class as usize)?.left;
        Some(Item { class, length: self.classes[class as usize].length, left })
    }
}
