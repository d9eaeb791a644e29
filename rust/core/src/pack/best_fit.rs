//! Best-fit decreasing: longest row first, each into the fullest pack that has room for it.
//!
//! Packs with the same content are interchangeable, so they are filled as a group. The count of
//! packs is exactly that of placing one row at a time.

use std::collections::BinaryHeap;

use super::Interrupt;
use super::histogram::Class;
use super::patterns::{Patterns, Run};
use crate::error::try_push;
use crate::{Error, Result};

/// The content of a pack, as a list that runs from its last rows to its first. Groups that split
/// share the part that they have in common.
struct Content {
    last: Run,
    before: Option<usize>,
}

/// Packs with the same content. Of two groups with equal space, the older is the better fit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    space: u32,
    content: Option<usize>,
    packs: u32,
}

/// The groups, split by whether the current length fits. Lengths only fall, and filling the best
/// fit only makes it better, so those that have room stay in order on a stack.
struct Groups {
    /// The best fit is last.
    with_room: Vec<Group>,
    too_full: BinaryHeap<Group>,
}

impl Groups {
    /// Moves on to a shorter length.
    fn admit(&mut self, length: u32, interrupt: &mut Interrupt) -> Result<()> {
        while self.too_full.peek().is_some_and(|group| group.space >= length) {
            interrupt.count(1)?;
            try_push(&mut self.with_room, self.too_full.pop().expect("it was just seen"))?;
        }
        Ok(())
    }

    /// Adds a group that has less space than the best fit.
    fn add(&mut self, group: Group, length: u32) -> Result<()> {
        if group.space >= length {
            return try_push(&mut self.with_room, group);
        }
        let count = self.too_full.len() + 1;
        self.too_full.try_reserve(1).map_err(|_| Error::out_of_memory::<Group>(count))?;
        self.too_full.push(group);
        Ok(())
    }
}

/// `classes` are shortest first, with lengths from 1 to `capacity`.
pub fn best_fit(classes: &[Class], capacity: u32, interrupt: &mut Interrupt) -> Result<Patterns> {
    let mut contents: Vec<Content> = Vec::new();
    // The empty packs never run out.
    let empty = Group { space: capacity, content: None, packs: u32::MAX };
    let mut groups = Groups { with_room: vec![empty], too_full: BinaryHeap::new() };

    let count = u32::try_from(classes.len()).expect("lengths are distinct and below 2^31");
    for (class, &Class { length, rows: mut left }) in (0..count).zip(classes).rev() {
        groups.admit(length, interrupt)?;
        while left > 0 {
            interrupt.count(1)?;
            let best = groups.with_room.last_mut().expect("an empty pack fits any row");
            // A pack that takes a row stays the best fit until it has no room for another.
            let rows = (best.space / length).min(left);
            let packs = (left / rows).min(best.packs);
            let space = best.space - rows * length;
            let filled = Group { space, content: Some(contents.len()), packs };
            try_push(&mut contents, Content { last: Run { class, rows }, before: best.content })?;
            left -= rows * packs;
            best.packs -= packs;
            if best.packs == 0 {
                groups.with_room.pop();
            }
            groups.add(filled, length)?;
        }
    }

    groups.admit(0, interrupt)?;
    let mut patterns = Patterns::default();
    let mut runs = Vec::new();
    for group in groups.with_room.iter().rev().filter(|group| group.content.is_some()) {
        runs.clear();
        for at in std::iter::successors(group.content, |&at| contents[at].before) {
            try_push(&mut runs, contents[at].last)?;
        }
        runs.reverse();
        interrupt.count(runs.len())?;
        patterns.push(&runs, group.packs)?;
    }
    Ok(patterns)
}
