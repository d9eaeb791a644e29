//! Joins rows on lines, and lays out once what neighbours have in common.
//!
//! In sorted order, a row shares no more with any earlier row than with the one just before it.
//! So a line is a prefix tree, written depth first.

use super::price::Size;
use super::{Lines, Options, Rows};

/// Bounds the search, which is quadratic in it.
const MOST_ROWS_ON_A_LINE: usize = 256;
/// What a further line may cost, as shares of a part's price. Lines of like width share a part.
const LINE_PRICES: [f64; 4] = [0.0, 0.25, 1.0, 4.0];

pub fn arrangements(rows: &Rows, options: &Options) -> Vec<Lines> {
    let (Some(widest), Some(_)) = (options.mask_width, rows.tokens(0)) else { return Vec::new() };
    // The same tokens in other columns have other positions.
    let key = |row| (rows.extent(row).start, rows.tokens(row).unwrap_or_default());
    let mut order: Vec<usize> = (0..rows.count()).collect();
    order.sort_by_key(|&row| key(row));
    let common = |pair: &[usize]| match (key(pair[0]), key(pair[1])) {
        ((a, _), (b, _)) if a != b => 0,
        ((_, a), (_, b)) => a.iter().zip(b).take_while(|(a, b)| a == b).count(),
    };
    let shared: Vec<usize> = [0].into_iter().chain(order.windows(2).map(common)).collect();
    if shared.iter().all(|&count| count == 0) {
        return Vec::new();
    }
    let sorted = Sorted { rows, order, shared };
    let cheapest = |share: &f64| sorted.lines(options, share * options.time.part, widest);
    let has_branch = |lines: &Lines| {
        lines.iter().flatten().any(|piece| piece.take.start > rows.extent(piece.row).start)
    };
    LINE_PRICES.iter().map(cheapest).filter(has_branch).collect()
}

struct Sorted<'a> {
    rows: &'a Rows<'a>,
    order: Vec<usize>,
    /// How many tokens each row of `order` has in common with the one before it.
    shared: Vec<usize>,
}

impl Sorted<'_> {
    fn lines(&self, options: &Options, line_price: f64, widest: usize) -> Lines {
        // For the rows before each place: their least price, and where their last line starts.
        let mut best = vec![(0.0, 0)];
        for end in 1..=self.order.len() {
            let (mut width, mut least) = (0, (f64::INFINITY, end - 1));
            for start in (end.saturating_sub(MOST_ROWS_ON_A_LINE)..end).rev() {
                width += self.rows.extent(self.order[start]).len();
                if start + 1 < end {
                    width -= self.shared[start + 1];
                    if width > widest {
                        break;
                    }
                }
                let line = options.time.of_lines(1, Size { width, context: 0 });
                if best[start].0 + line_price + line < least.0 {
                    least = (best[start].0 + line_price + line, start);
                }
            }
            best.push(least);
        }
        let (mut lines, mut end) = (Vec::new(), self.order.len());
        while end > 0 {
            let start = best[end].1;
            let shared = |at| if at == start { 0 } else { self.shared[at] };
            lines
                .push((start..end).map(|at| self.rows.piece(self.order[at], shared(at))).collect());
            end = start;
        }
        lines
    }
}
