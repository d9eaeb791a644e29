//! Plans how a model can compute a padded batch without its padding, or its rows' shared prefixes.
//!
//! The batch becomes one or more *parts*, each a [`Placement`](crate::placement::Placement) of
//! pieces of its rows. A *slot* is a position in the parts, counted through all of them.

mod group;
mod join;
mod plan;
mod prefix;
mod price;
mod rows;
#[cfg(test)]
mod tests;

pub use plan::Plan;
pub use price::Price;
pub use rows::Rows;

use crate::Result;
use crate::placement::Piece;
use crate::shape::MAX_ELEMENTS;
use group::group;
use price::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Rows of similar length make a part, with only the columns that they need.
    Split,
    /// Rows lie end to end on lines.
    Join,
    /// Likewise, and what a row shares with the one before it is left out.
    Prefix,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub ways: Vec<Way>,
    pub time: Price,
    /// No plan takes more of it than the batch does.
    pub memory: Price,
    /// How many times faster a plan must be. With `None`, the best one is taken even if slower.
    pub least_gain: Option<f64>,
    pub is_one_part: bool,
    /// The widest line that a mask may have, or `None` if offsets keep rows apart on one line.
    pub mask_width: Option<usize>,
}

/// The pieces on each line.
type Lines = Vec<Vec<Piece>>;

/// The quickest plan, or `None` if the batch is best left as it is.
pub fn plan(rows: &Rows, options: &Options) -> Result<Option<Plan>> {
    let whole = [(rows.count(), Size { width: rows.width, context: rows.context_width })];
    let mut best: Option<(f64, Way, Vec<Lines>)> = None;
    for &way in &options.ways {
        for parts in candidates(way, rows, options) {
            let sizes: Vec<_> =
                parts.iter().map(|part| (part.len(), size_of(part, rows))).collect();
            let gain = options.time.of(&whole) / options.time.of(&sizes);
            let to_beat = best.as_ref().map(|best| best.0).or(options.least_gain);
            let is_allowed = sizes != whole
                && options.memory.of(&sizes) <= options.memory.of(&whole)
                && (way == Way::Split || masks_fit(&sizes, options));
            if is_allowed && to_beat.is_none_or(|least| gain > least) {
                best = Some((gain, way, parts));
            }
        }
    }
    best.map(|(gain, way, parts)| Plan::new(way, gain, &parts, rows)).transpose()
}

fn candidates(way: Way, rows: &Rows, options: &Options) -> Vec<Vec<Lines>> {
    let arrangements = match way {
        Way::Split => return vec![split(rows, options)],
        _ if !rows.are_solid || rows.context_width > 0 => Vec::new(),
        Way::Join => join::arrangements(rows, options),
        Way::Prefix => prefix::arrangements(rows, options),
    };
    arrangements.into_iter().map(|lines| into_parts(lines, rows, options, false)).collect()
}

fn split(rows: &Rows, options: &Options) -> Vec<Lines> {
    let lines = (0..rows.count()).map(|row| vec![rows.piece(row, 0)]).collect();
    let mut parts = into_parts(lines, rows, options, options.least_gain.is_none());
    // A part is a rectangle of the batch, so its rows keep their own padding, on their own side.
    for part in &mut parts {
        let start = part.iter().map(|line| line[0].take.start).min().unwrap_or(0);
        let end = part.iter().map(|line| line[0].take.end).max().unwrap_or(0);
        part.sort_by_key(|line| line[0].row);
        for line in part {
            line[0].take = start..end;
        }
    }
    parts
}

fn into_parts(mut lines: Lines, rows: &Rows, options: &Options, must_cut: bool) -> Vec<Lines> {
    if options.is_one_part {
        return vec![lines];
    }
    let sizes: Vec<_> = lines.chunks(1).map(|line| size_of(line, rows)).collect();
    let take = |numbers: Vec<usize>| {
        numbers.into_iter().map(|number| std::mem::take(&mut lines[number])).collect()
    };
    group(&sizes, &options.time, must_cut).into_iter().map(take).collect()
}

fn size_of(lines: &[Vec<Piece>], rows: &Rows) -> Size {
    let line = |pieces: &Vec<Piece>| Size {
        width: pieces.iter().map(|piece| piece.take.len()).sum(),
        context: pieces.iter().map(|piece| rows.context(piece.row)).max().unwrap_or(0),
    };
    lines.iter().map(line).fold(Size::default(), Size::covering)
}

fn masks_fit(sizes: &[(usize, Size)], options: &Options) -> bool {
    options.mask_width.is_none_or(|widest| {
        sizes.iter().all(|&(lines, Size { width, .. })| {
            width <= widest && lines.saturating_mul(width).saturating_mul(width) <= MAX_ELEMENTS
        })
    })
}
