//! Cuts lines into parts, each of which is padded to its own size.

use super::price::{Price, Size};

/// The search is quadratic in the places where it may cut, so it tries at most so many.
const MOST_CUTS: usize = 128;

/// The numbers of each part's lines, in the cheapest grouping of lines that neighbour by price.
/// With `must_cut`, lines of different sizes make at least two parts.
pub fn group(sizes: &[Size], price: &Price, must_cut: bool) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by(|&a, &b| price.of_lines(1, sizes[b]).total_cmp(&price.of_lines(1, sizes[a])));
    let changes: Vec<usize> = (0..order.len())
        .filter(|&at| at == 0 || sizes[order[at]] != sizes[order[at - 1]])
        .collect();
    let step = changes.len().div_ceil(MOST_CUTS).max(1);
    let cuts: Vec<usize> = changes.into_iter().step_by(step).chain([order.len()]).collect();
    let cover = |ends: &[usize]| {
        order[ends[0]..ends[1]].iter().fold(Size::default(), |all, &line| all.covering(sizes[line]))
    };
    let blocks: Vec<Size> = cuts.windows(2).map(cover).collect();

    // For the lines before each cut: their least price, and the cut at which their last part starts.
    let mut best = vec![(0.0, 0)];
    for end in 1..cuts.len() {
        let earliest = usize::from(must_cut && end == blocks.len() && end > 1);
        let (mut size, mut least) = (Size::default(), (f64::INFINITY, 0));
        for start in (earliest..end).rev() {
            size = size.covering(blocks[start]);
            let total = best[start].0 + price.of(&[(cuts[end] - cuts[start], size)]);
            if total <= least.0 {
                least = (total, start);
            }
        }
        best.push(least);
    }
    let (mut parts, mut end) = (Vec::new(), blocks.len());
    while end > 0 {
        let start = best[end].1;
        parts.push(order[cuts[start]..cuts[end]].to_vec());
        end = start;
    }
    parts.reverse();
    parts
}
