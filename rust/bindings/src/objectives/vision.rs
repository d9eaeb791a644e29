//! The tokens that stand for images: their labels, their count, and their positions in Qwen.

use fastcollate_core::Error;
use fastcollate_core::columns::{IDS, POSITIONS};
use fastcollate_core::mask::Token;
use fastcollate_core::mrope::{self, Grid, Media};
use pyo3::prelude::*;

use super::{Id, View, with_view};
use crate::collate::placed::Placed;
use crate::error::Result;
use crate::output::Output;

/// How often each row has the token `id`. With `hides`, those lose their labels.
#[pyfunction]
pub fn count_tokens(py: Python<'_>, placed: &Placed, id: i64, hides: bool) -> Result<Vec<usize>> {
    fn run<T: Id>(view: &View<'_, T>, id: T, hides: bool) -> Result<Vec<usize>> {
        let mut counts = Vec::new();
        view.with_ids(|ids| {
            for document in view.placement.documents() {
                counts.resize(counts.len().max(document.row + 1), 0);
                counts[document.row] +=
                    ids[document.place].iter().filter(|&&one| one == id).count();
            }
            Ok(())
        })?;
        if hides {
            let hide = |label: &mut T| *label = if *label == id { T::IGNORE } else { *label };
            view.with_labels(|labels| labels.iter_mut().for_each(hide))?;
        }
        Ok(counts)
    }
    with_view!(py, placed, view => run(&view, Token::from_id(id)?, hides))
}

/// A token's id, and the frames, height, width and interval of each grid that it stands for.
type Grids = (i64, Vec<(usize, usize, usize, f32)>);

/// Gives `position_ids` a first axis of 4: as they were, and then in time, height and width.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn add_mrope(py: Python<'_>, placed: &Placed, media: Vec<Grids>) -> Result<()> {
    fn run<T: Id>(view: &View<'_, T>, media: &[Grids]) -> Result<()> {
        let text = view.column(intern!(view.py(), POSITIONS))?;
        let text = text.ok_or_else(|| Error::column(POSITIONS, "missing"))?;
        let (text, [lines, width]) = (text.slice()?, view.placement.dims());
        view.documents()?.check(POSITIONS, text)?;
        let mut output = Output::new(POSITIONS, T::DTYPE, &[4, lines, width])?;
        let mut planes: Vec<_> = output.values::<T>().chunks_exact_mut(text.len().max(1)).collect();
        for plane in &mut planes {
            plane.copy_from_slice(text);
        }
        let [_, time, height, across] = &mut planes[..] else {
            return Err(Error::column(IDS, "every row of the batch is empty").into());
        };
        let grid = |&(frames, height, width, interval)| Grid { frames, height, width, interval };
        let grids: Vec<Vec<_>> =
            media.iter().map(|kind| kind.1.iter().map(grid).collect()).collect();
        let mut kinds = Vec::new();
        for ((id, _), grids) in media.iter().zip(&grids) {
            kinds.push(Media { id: T::from_id(*id)?, grids: grids.iter() });
        }
        view.with_ids(|ids| {
            Ok(mrope::positions(&view.placement, ids, &mut kinds, [time, height, across])?)
        })?;
        view.set(POSITIONS, output)
    }
    with_view!(py, placed, view => run(&view, &media))
}
