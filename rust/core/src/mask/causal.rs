//! Labels for next-token prediction. The model does the shifting.

use super::{Grid, Token};
use crate::element::Element;
use crate::simd::{fill, vectorized};

/// Copies the ids, hiding every one that equals `pad`. Returns the first row that thereby lost
/// the label of a real token.
pub fn labels_by_id<T: Token>(
    grid: &Grid<T>,
    ids: &[T],
    pad: T,
    labels: &mut [T],
) -> Option<usize> {
    let mut loser = None;
    for row in 0..grid.rows() {
        let (line, tokens) = (grid.line(row), grid.tokens(row));
        let mut copy = |range: std::ops::Range<usize>| {
            let (labels, ids) = (&mut labels[range.clone()], &ids[range]);
            vectorized(
                #[inline(always)]
                || {
                    let mut hid = false;
                    for (label, &id) in labels.iter_mut().zip(ids) {
                        hid |= id == pad;
                        *label = if id == pad { T::IGNORE } else { id };
                    }
                    hid
                },
            )
        };
        copy(line.start..tokens.start);
        let hid = copy(tokens.clone());
        copy(tokens.end..line.end);
        if hid && loser.is_none() && tokens.into_iter().any(|at| ids[at] == pad && grid.attends(at))
        {
            loser = Some(row);
        }
    }
    loser
}

/// Copies the ids of real tokens, whatever their value.
pub fn labels_by_position<T: Token>(grid: &Grid<T>, ids: &[T], ignore: T, labels: &mut [T]) {
    for row in 0..grid.rows() {
        let (line, given) = (grid.line(row), grid.given(row));
        fill(&mut labels[line.start..given.start], ignore);
        labels[given.clone()].copy_from_slice(&ids[given.clone()]);
        if let Some(attention) = grid.attention {
            hide(&mut labels[given.clone()], &attention[given.clone()], ignore);
        }
        fill(&mut labels[given.end..line.end], ignore);
    }
}

/// Hides the labels where `mask` is 0.
pub fn hide<T: Element, M: Element>(labels: &mut [T], mask: &[M], ignore: T) {
    vectorized(
        #[inline(always)]
        || {
            for (label, &flag) in labels.iter_mut().zip(mask) {
                *label = if flag == M::zeroed() { ignore } else { *label };
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::on_every_path;

    #[test]
    fn a_real_token_equal_to_the_pad_id_is_reported_or_kept() {
        on_every_path(|| {
            let ids = [5_i64, 9, 9, 6, 7, 9];
            let grid = Grid::new(3, &[[0, 3], [0, 3]], Some(&[1, 0, 0, 1, 1, 1])).unwrap();
            let mut labels = [0; 6];
            assert_eq!(labels_by_id(&grid, &ids, 9, &mut labels), Some(1));
            assert_eq!(labels, [5, -100, -100, 6, 7, -100]);
            labels_by_position(&grid, &ids, -100, &mut labels);
            assert_eq!(labels, [5, -100, -100, 6, 7, 9]);
        });
    }
}
