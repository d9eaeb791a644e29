//! Decides, from shapes alone, whether a column is padded with the ids, by itself, or not at all.

use crate::shape::Shape;
use crate::{Error, Result};

/// What a column's name and the options lead us to expect of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// One value for each token. Anything else is wrong.
    PerToken,
    /// One value for each token, if it is as long as the ids.
    PerTokenIfAligned,
    /// The same; and if it is ragged otherwise, it is padded separately.
    Padded,
    /// The user said never to pad it.
    NeverPadded,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    PadWithIds,
    /// To its own longest row.
    PadSeparately,
    Stack,
    /// As long as the ids in rows of one length, which may be chance.
    Ambiguous,
}

/// The lengths that every other column is measured against.
pub struct Ids<'a> {
    /// `None` if the rows have no ids.
    pub name: Option<&'a str>,
    pub lengths: &'a [usize],
}

/// `advice` says what to do about a column that is ragged and not as long as the ids.
pub fn treatment(
    column: &str,
    expected: Expected,
    shapes: &[Shape],
    ids: &Ids,
    advice: impl FnOnce() -> String,
) -> Result<Treatment> {
    let unaligned = first_unaligned(shapes, ids.lengths);
    let uneven = shapes.iter().position(|shape| *shape != shapes[0]);
    let against_ids = |row: usize| {
        format!("{} for {} {}", shapes[row], ids.lengths[row], ids.name.unwrap_or("ids"))
    };
    let (row, problem) = match (expected, unaligned, uneven) {
        (Expected::PerToken | Expected::PerTokenIfAligned | Expected::Padded, None, _)
        | (Expected::Unknown, None, Some(_)) => return Ok(Treatment::PadWithIds),
        (Expected::PerToken, Some(row), _) => (row, format!("{}; align them", against_ids(row))),
        (Expected::Unknown, None, None) => return Ok(Treatment::Ambiguous),
        (_, _, None) => return Ok(Treatment::Stack),
        (Expected::Padded, ..) => return Ok(Treatment::PadSeparately),
        (Expected::NeverPadded, _, Some(row)) => {
            let (found, first) = (shapes[row], shapes[0]);
            (row, format!("{found}, but row 0 has {first} and pad_values says never to pad it"))
        }
        (_, Some(row), _) if ids.name.is_none() => {
            (row, format!("{}, but the rows differ in shape; {}", shapes[row], advice()))
        }
        (_, Some(row), _) => (row, format!("{}; {}", against_ids(row), advice())),
    };
    Err(Error::cell(row, column, problem))
}

/// The first row whose cell does not have one item for each token.
pub fn first_unaligned(shapes: &[Shape], lengths: &[usize]) -> Option<usize> {
    shapes.iter().zip(lengths).position(|(shape, &n)| shape.depth() == 0 || shape.length() != n)
}

/// The shape of one item of a column that is to be padded, which all its cells must share.
pub fn item_shape(column: &str, shapes: &[Shape]) -> Result<Shape> {
    if shapes.iter().all(|shape| shape.depth() == 1) {
        return Ok(Shape::default());
    }
    let model = shapes.iter().position(|shape| shape.length() > 0).unwrap_or(0);
    let item = shapes.get(model).map(Shape::item).unwrap_or_default();
    for (row, shape) in shapes.iter().enumerate() {
        if shape.depth() == 0 {
            return Err(Error::cell(row, column, "a single value where a sequence should be"));
        }
        // An empty list says nothing of its items.
        if shape.length() > 0 && shape.item() != item {
            let other = shapes[model];
            let problem =
                format!("{shape}, but row {model} has {other}; only the first axis can be padded");
            return Err(Error::cell(row, column, problem));
        }
    }
    Ok(item)
}
