//! Columns of images and videos. A row has any number of entries, and a batch has them all, in order.

use crate::shape::Shape;

pub const NAMES: [&str; 7] = [
    "pixel_values",
    "pixel_attention_mask",
    "image_sizes",
    "image_grid_thw",
    "pixel_values_videos",
    "video_grid_thw",
    "second_per_grid_ts",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// The batch has at least so many axes. A cell with one fewer than the batch is one entry.
    pub axes: usize,
    /// Whether a cell's further axes are only nesting.
    pub is_exact: bool,
    /// Whether entries of different shapes are padded with zeros.
    pub pads: bool,
    /// Whether a row without images gets an entry of padding.
    pub is_per_row: bool,
}

/// A family of models shows in the columns that the batch `has`.
pub fn rule(name: &str, has: impl Fn(&str) -> bool) -> Rule {
    let at_least = |axes| Rule { axes, ..Rule::default() };
    let exactly = |axes| Rule { is_exact: true, ..at_least(axes) };
    let by_row = |axes| Rule { pads: true, is_per_row: true, ..at_least(axes) };
    match name {
        // Qwen's (patches, features).
        "pixel_values" if has("image_grid_thw") => exactly(2),
        "pixel_values_videos" if has("video_grid_thw") => exactly(2),
        // Idefics's (rows, images, channels, height, width).
        "pixel_values" if has("pixel_attention_mask") => by_row(5),
        "pixel_attention_mask" => by_row(4),
        // Pixtral and LLaVA-NeXT tell an image from its padding by its size.
        "pixel_values" => Rule { pads: has("image_sizes"), ..at_least(4) },
        "pixel_values_videos" => at_least(5),
        "image_sizes" | "image_grid_thw" | "video_grid_thw" => exactly(2),
        "second_per_grid_ts" => exactly(1),
        _ => at_least(1),
    }
}

/// The shape of one entry of the batch, and how many entries each cell has. Otherwise the number
/// of the first cell that doesn't fit, and what is wrong with it.
pub fn measure(rule: Rule, cells: &[Shape]) -> Result<(Vec<usize>, Vec<usize>), (usize, String)> {
    let axes = cells.iter().map(Shape::depth).fold(rule.axes, usize::max);
    let (mut entry, mut counts): (Option<Vec<usize>>, _) = (None, Vec::with_capacity(cells.len()));
    for (number, cell) in cells.iter().enumerate() {
        let (count, own) = match axes - cell.depth() {
            0 => (cell.length(), cell.item()),
            1 => (1, *cell),
            _ => return Err((number, format!("{cell}, but an entry has {} axes", axes - 1))),
        };
        counts.push(count);
        let dims = entry.get_or_insert_with(|| own.dims().collect());
        if !rule.pads && !own.dims().eq(dims.iter().copied()) {
            let problem = format!(
                "entries of {own}, but earlier ones have shape {dims:?}; process all rows alike"
            );
            return Err((number, problem));
        }
        dims.iter_mut().zip(own.dims()).for_each(|(most, dim)| *most = dim.max(*most));
    }
    Ok((entry.unwrap_or_default(), counts))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(dims: &[usize]) -> Shape {
        let mut shape = Shape::default();
        dims.iter().try_for_each(|&dim| shape.push(dim)).unwrap();
        shape
    }

    #[test]
    fn a_cell_may_lack_its_leading_axis() {
        let cells = [shape(&[3, 8, 8]), shape(&[2, 3, 8, 8])];
        assert_eq!(
            measure(rule("pixel_values", |_| false), &cells),
            Ok((vec![3, 8, 8], vec![1, 2]))
        );
    }

    #[test]
    fn only_some_families_pad() {
        let cells = [shape(&[1, 3, 8, 4]), shape(&[1, 3, 6, 9])];
        assert_eq!(measure(rule("pixel_values", |_| false), &cells).unwrap_err().0, 1);
        let sized = rule("pixel_values", |name| name == "image_sizes");
        assert_eq!(measure(sized, &cells), Ok((vec![3, 8, 9], vec![1, 1])));
    }
}
