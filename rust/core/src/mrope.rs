//! The positions in time, height and width that Qwen's vision models give to each token.
//!
//! Text counts up on all three axes. An image or a video spans a grid from where the text stands,
//! and the text goes on from the grid's largest position.

use crate::mask::Token;
use crate::placement::Placement;
use crate::{Error, Result};

/// The tokens of one image or video.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub frames: usize,
    pub height: usize,
    pub width: usize,
    /// How many positions lie between two frames.
    pub interval: f32,
}

/// The id of the tokens that stand for one kind of media, and its grids in the batch's order.
pub struct Media<'a, T> {
    pub id: T,
    pub grids: std::slice::Iter<'a, Grid>,
}

/// `planes` are time, height and width. They come with the text's positions, and keep those
/// until a document's first image.
pub fn positions<T: Token>(
    placement: &Placement,
    ids: &[T],
    media: &mut [Media<'_, T>],
    mut planes: [&mut [T]; 3],
) -> Result<()> {
    for document in placement.documents() {
        let (mut at, end) = (document.place.start, document.place.end);
        let mut next: Option<i64> = None;
        while at < end {
            let Some(kind) = media.iter_mut().find(|kind| kind.id == ids[at]) else {
                if let Some(position) = &mut next {
                    let value = T::from_id(*position)?;
                    for plane in &mut planes {
                        plane[at] = value;
                    }
                    *position += 1;
                }
                at += 1;
                continue;
            };
            let size =
                |grid: &Grid| grid.frames.saturating_mul(grid.height).saturating_mul(grid.width);
            let fits = |grid: &&Grid| {
                let tokens = ids[at..end].get(..size(grid));
                tokens.is_some_and(|run| !run.is_empty() && run.iter().all(|&id| id == kind.id))
            };
            let grid = kind.grids.next().filter(fits).ok_or_else(|| {
                let problem = "a run of image tokens does not match its grid; don't truncate rows";
                Error::cell(document.row, "input_ids", problem)
            })?;
            let start = next.unwrap_or(planes[0][at].into());
            next = Some(1 + span(grid, start, at, &mut planes)?);
            at += size(grid);
        }
    }
    Ok(())
}

/// Writes a grid from `at` on, and returns its largest position.
#[expect(clippy::cast_possible_truncation, clippy::cast_precision_loss, reason = "as in torch")]
fn span<T: Token>(
    grid: &Grid,
    start: i64,
    mut at: usize,
    planes: &mut [&mut [T]; 3],
) -> Result<i64> {
    let mut largest = start;
    for frame in 0..grid.frames {
        let time = start.saturating_add((frame as f32 * grid.interval) as i64);
        for height in (start..).take(grid.height) {
            planes[0][at..at + grid.width].fill(T::from_id(time)?);
            planes[1][at..at + grid.width].fill(T::from_id(height)?);
            for (slot, width) in planes[2][at..at + grid.width].iter_mut().zip(start..) {
                *slot = T::from_id(width)?;
            }
            at += grid.width;
            largest = largest.max(time).max(height).max(planes[2][at - 1].into());
        }
    }
    Ok(largest.min(i64::MAX / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(ids: &[i64], grids: &[Grid]) -> Result<[Vec<i64>; 3]> {
        let placement = Placement::stacked("ids", 1, ids.len())?;
        let mut planes = [(); 3].map(|()| (0..).take(ids.len()).collect::<Vec<i64>>());
        let media = &mut [Media { id: 9, grids: grids.iter() }];
        positions(&placement, ids, media, planes.each_mut().map(Vec::as_mut_slice))?;
        Ok(planes)
    }

    #[test]
    fn text_goes_on_from_the_largest_position_of_a_video() {
        let grid = Grid { frames: 2, height: 1, width: 2, interval: 2.5 };
        let expected = [[0, 1, 1, 3, 3, 4], [0, 1, 1, 1, 1, 4], [0, 1, 2, 1, 2, 4]];
        assert_eq!(run(&[5, 9, 9, 9, 9, 5], &[grid]).unwrap(), expected);
        assert!(run(&[5, 9, 9, 9, 5, 9], &[grid]).is_err());
    }
}
