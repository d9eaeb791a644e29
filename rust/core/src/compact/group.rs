//! Sorts rows into groups, each of which is padded to its own size and computed in one call.

/// The search is quadratic in the places where it may cut, so it tries at most so many.
const MOST_CUTS: usize = 128;

/// How many queries a row has, and how many keys they attend to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub queries: usize,
    pub keys: usize,
}

impl Size {
    fn covering(self, other: Self) -> Self {
        Self { queries: self.queries.max(other.queries), keys: self.keys.max(other.keys) }
    }
}

/// What a group costs. Only the ratios between the fields matter, and padding counts too.
#[derive(Clone, Copy, Debug)]
pub struct Price {
    pub call: f64,
    pub query: f64,
    pub key: f64,
    /// For each query and key.
    pub pair: f64,
}

impl Price {
    #[expect(clippy::cast_precision_loss, reason = "a price is an estimate")]
    pub fn of(&self, rows: usize, size: Size) -> f64 {
        let (queries, keys) = (size.queries as f64, size.keys as f64);
        let row = self.query * queries + self.key * keys + self.pair * queries * keys;
        self.call + rows as f64 * row
    }
}

/// The rows of each group. Rows are sorted by price, and the sorted list is cut where that pays.
pub fn group(sizes: &[Size], price: &Price) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by(|&a, &b| price.of(1, sizes[b]).total_cmp(&price.of(1, sizes[a])));
    let changes: Vec<usize> = (0..order.len())
        .filter(|&at| at == 0 || sizes[order[at]] != sizes[order[at - 1]])
        .collect();
    let step = changes.len().div_ceil(MOST_CUTS).max(1);
    let cuts: Vec<usize> = changes.into_iter().step_by(step).chain([order.len()]).collect();
    let cover = |ends: &[usize]| {
        order[ends[0]..ends[1]].iter().fold(Size::default(), |all, &row| all.covering(sizes[row]))
    };
    let blocks: Vec<Size> = cuts.windows(2).map(cover).collect();

    // For the rows before each cut: their least price, and the cut at which their last group starts.
    let mut best = vec![(0.0, 0)];
    for end in 1..cuts.len() {
        let (mut size, mut least) = (Size::default(), (f64::INFINITY, 0));
        for start in (0..end).rev() {
            size = size.covering(blocks[start]);
            let total = best[start].0 + price.of(cuts[end] - cuts[start], size);
            if total <= least.0 {
                least = (total, start);
            }
        }
        best.push(least);
    }
    let (mut groups, mut end) = (Vec::new(), blocks.len());
    while end > 0 {
        let start = best[end].1;
        groups.push(order[cuts[start]..cuts[end]].to_vec());
        end = start;
    }
    groups.reverse();
    groups
}
