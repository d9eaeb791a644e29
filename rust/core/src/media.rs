//! Columns of images and videos. A row has any number of entries, and a batch has them all, in order.

use crate::shape::{MAX_DEPTH, Shape};

/// The columns that are always media. [`rule`] also knows a few whose names are too common to be
/// listed here, such as `input_features`; a collator names those for the families that have them.
pub const NAMES: [&str; 28] = [
    "pixel_values",
    "pixel_attention_mask",
    "image_sizes",
    "image_grid_thw",
    "pixel_values_videos",
    "video_grid_thw",
    "second_per_grid_ts",
    // Gemma 4
    "image_position_ids",
    "video_position_ids",
    "num_frames_per_video",
    // Mllama
    "aspect_ratio_ids",
    "aspect_ratio_mask",
    // LLaVA-OneVision and Video-LLaVA
    "batch_num_images",
    "pixel_values_images",
    // Molmo
    "image_token_pooling",
    "image_grids",
    "image_num_crops",
    "video_token_pooling",
    "video_grids",
    // DeepSeek-VL, DeepSeek-OCR and Step 3
    "high_res_pixel_values",
    "pixel_values_local",
    "num_local_patches",
    // VideoLLaMA 3
    "image_merge_sizes",
    "video_merge_sizes",
    "video_compression_mask",
    // Aria, LFM2-VL and Nemotron
    "pixel_mask",
    "spatial_shapes",
    "image_grid_hw",
];

/// How the cells of a column make a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Join {
    /// Their entries follow one another on the first axis.
    #[default]
    Entries,
    /// The same, and a row without images gets one entry of padding.
    Rows,
    /// Each row has one entry, whose first axis is placed as the row's tokens are.
    Tokens,
    /// The batch has one entry, in which the cells follow one another on the last axis.
    LastAxis,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// The batch has at least so many axes. A cell with one fewer than the batch is one entry.
    pub axes: usize,
    /// A cell with more than `axes` axes, and at most this many, is a list of cells.
    pub nested_axes: usize,
    /// Whether entries of different shapes are padded with zeros.
    pub pads: bool,
    pub join: Join,
}

impl Rule {
    pub fn is_list_of_cells(&self, cell: &Shape) -> bool {
        (self.axes + 1..=self.nested_axes).contains(&cell.depth())
    }
}

/// A family of models shows in the columns that the batch `has`.
pub fn rule(name: &str, has: impl Fn(&str) -> bool) -> Rule {
    let at_least = |axes| Rule { axes, ..Rule::default() };
    let exactly = |axes| Rule { nested_axes: MAX_DEPTH, ..at_least(axes) };
    let padded = |axes| Rule { pads: true, ..at_least(axes) };
    let by_row = |axes| Rule { join: Join::Rows, ..padded(axes) };
    // Qwen's (patches, features), or Kimi's (patches, channels, height, width).
    let patches = Rule { nested_axes: 3, ..at_least(2) };
    // MiniCPM's (1, channels, height, the widths of all patches).
    let strip = Rule { join: Join::LastAxis, ..at_least(4) };
    let has_any = |names: &[&str]| names.iter().any(|name| has(name));
    match name {
        "pixel_values" if has_any(&["image_grid_thw", "image_grid_hw"]) => patches,
        "pixel_values_videos" if has("video_grid_thw") => patches,
        "pixel_values" if has("target_sizes") => strip,
        "pixel_values_videos" if has("target_sizes_videos") => strip,
        // (images, patches, features) in Gemma 4, Molmo and LFM2-VL.
        "pixel_values" if has_any(&["image_position_ids", "image_grids", "spatial_shapes"]) => {
            exactly(3)
        }
        "pixel_values_videos" if has_any(&["video_position_ids", "video_grids"]) => exactly(3),
        "pixel_attention_mask" if has("spatial_shapes") => exactly(2),
        // Mllama's (rows, images, tiles, channels, height, width).
        "pixel_values" if has("aspect_ratio_ids") => by_row(6),
        "aspect_ratio_ids" | "pixel_attention_mask" => by_row(2),
        "aspect_ratio_mask" => by_row(3),
        "cross_attention_mask" if has("aspect_ratio_ids") => {
            Rule { join: Join::Tokens, ..padded(4) }
        }
        // Idefics's (rows, images, channels, height, width). Its mask has a value for each pixel,
        // and Granite Docling's has one for each image.
        "pixel_values" if has("pixel_attention_mask") => by_row(5),
        // Pixtral and LLaVA-NeXT tell an image from its padding by its size.
        "pixel_values" if has("image_sizes") => padded(4),
        "pixel_values" | "pixel_values_images" | "pixel_values_local" | "high_res_pixel_values" => {
            at_least(4)
        }
        "pixel_values_videos" => at_least(5),
        // Gemma's audio: (clips, frames, features).
        "input_features" if has("input_features_mask") => padded(3),
        "input_features_mask" if has("input_features") => padded(2),
        "image_position_ids" | "video_position_ids" | "pixel_mask" => exactly(3),
        "image_sizes"
        | "image_grid_thw"
        | "video_grid_thw"
        | "image_grid_hw"
        | "image_grids"
        | "video_grids"
        | "image_token_pooling"
        | "video_token_pooling"
        | "spatial_shapes" => exactly(2),
        "target_sizes" | "target_sizes_videos" => at_least(2),
        _ if NAMES.contains(&name) => exactly(1),
        _ => at_least(1),
    }
}

/// The shape of one entry of the batch, and how many entries each cell has. Otherwise the number
/// of the first cell that doesn't fit, and what is wrong with it.
pub fn measure(rule: Rule, cells: &[Shape]) -> Result<(Vec<usize>, Vec<usize>), (usize, String)> {
    let mut axes = cells.iter().map(Shape::depth).fold(rule.axes, usize::max);
    // A mask of (images, height, width) is Idefics's, without its leading axis.
    if (rule.join, rule.axes, axes) == (Join::Rows, 2, 3) {
        axes = 4;
    }
    let (mut entry, mut counts): (Option<Vec<usize>>, _) = (None, Vec::with_capacity(cells.len()));
    for (number, cell) in cells.iter().enumerate() {
        let (count, own) = match axes - cell.depth() {
            0 => (cell.length(), cell.item()),
            1 => (1, *cell),
            _ => return Err((number, format!("{cell}, but an entry has {} axes", axes - 1))),
        };
        counts.push(count);
        let dims = entry.get_or_insert_with(|| own.dims().collect());
        let compared = dims.len() - usize::from(rule.join == Join::LastAxis);
        if !rule.pads && !own.dims().take(compared).eq(dims[..compared].iter().copied()) {
            let problem = format!(
                "entries of {own}, but earlier ones have shape {dims:?}; process all rows alike"
            );
            return Err((number, problem));
        }
        if count != 1 && matches!(rule.join, Join::Tokens | Join::LastAxis) {
            return Err((number, format!("{cell} is a batch; call the processor for each row")));
        }
        if rule.join == Join::LastAxis && number > 0 {
            dims[compared] += own.dim(compared);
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
    fn strips_of_patches_add_up_on_the_last_axis() {
        let strip = rule("pixel_values", |name| name == "target_sizes");
        let cells = [shape(&[1, 3, 2, 8]), shape(&[3, 2, 20])];
        assert_eq!(measure(strip, &cells), Ok((vec![3, 2, 28], vec![1, 1])));
        assert_eq!(measure(strip, &[cells[0], shape(&[1, 3, 4, 8])]).unwrap_err().0, 1);
    }

    #[test]
    fn only_some_families_pad() {
        let cells = [shape(&[1, 3, 8, 4]), shape(&[1, 3, 6, 9])];
        assert_eq!(measure(rule("pixel_values", |_| false), &cells).unwrap_err().0, 1);
        let sized = rule("pixel_values", |name| name == "image_sizes");
        assert_eq!(measure(sized, &cells), Ok((vec![3, 8, 9], vec![1, 1])));
    }
}
