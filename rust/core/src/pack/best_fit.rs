//! Best-fit decreasing: longest row first, each into the fullest pack that has room for it.
//!
//! Packs with the same content are interchangeable, so they are filled as a group. The count of
//! packs is exactly that of placing one row at a time.

use std::collections::BTreeMap;

use super::histogram::Class;
use super::patterns::{Patterns, Run};
use super::{Interrupt, PackError};

/// The content of a pack, as a list that runs from its last rows to its first. Groups that split
/// share the part that they have in common.
struct Content {
    last: Run,
    before: Option<usize>,
}

/// `classes` are shortest first, with lengths from 1 to `capacity`.
pub fn best_fit(
    classes: &[Class],
    capacity: u32,
    interrupt: &mut Interrupt,
) -> Result<Patterns, PackError> {
    let mut contents: Vec<Content> = Vec::new();
    // The number of packs with each free space and content. The empty packs never run out.
    let mut groups = BTreeMap::from([((capacity, None), u32::MAX)]);

    let count = u32::try_from(classes.len()).expect("lengths are distinct and below 2^31");
    for (class, &Class { length, rows: mut left }) in (0..count).zip(classes).rev() {
        while left > 0 {
            interrupt.step()?;
            let (&(space, before), available) =
                groups.range_mut((length, None)..).next().expect("an empty pack fits any row");
            // A pack that takes a row stays the best fit until it has no room for another.
            let rows = (space / length).min(left);
            let packs = (left / rows).min(*available);
            left -= rows * packs;
            *available -= packs;
            if *available == 0 {
                groups.remove(&(space, before));
            }
            groups.insert((space - rows * length, Some(contents.len())), packs);
            contents.try_reserve(1).map_err(|_| PackError::OutOfMemory)?;
            contents.push(Content { last: Run { class, rows }, before });
        }
    }

    let mut patterns = Patterns::default();
    let mut runs = Vec::new();
    for ((_, content), packs) in groups.into_iter().filter(|((_, content), _)| content.is_some()) {
        interrupt.step()?;
        runs.clear();
        runs.extend(
            std::iter::successors(content, |&at| contents[at].before).map(|at| contents[at].last),
        );
        runs.reverse();
        patterns.push(&runs, packs)?;
    }
    Ok(patterns)
}
