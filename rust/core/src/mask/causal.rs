//! Labels for next-token prediction. The model does the shifting.

use std::convert::Infallible;

use super::{Documents, Token};
use crate::element::Element;
use crate::placement::Placement;
use crate::simd::vectorized;

/// Copies the ids of the documents, hiding every one that equals `pad`. Returns the first row that
/// thereby lost the label of a real token.
pub fn labels_by_id<T: Token>(
    documents: &Documents<T>,
    ids: &[T],
    pad: T,
    labels: &mut [T],
) -> Option<usize> {
    let mut row_with_hidden_label = None;
    let Ok(()) = documents.placement.write(labels, 1, T::IGNORE, |_, piece, labels| {
        let hid = vectorized(
            #[inline(always)]
            || {
                let mut hid = false;
                for (label, &id) in labels.iter_mut().zip(&ids[piece.place()]) {
                    hid |= id == pad;
                    *label = if id == pad { T::IGNORE } else { id };
                }
                hid
            },
        );
        let is_real = |at: usize| ids[at] == pad && documents.attends(at);
        if hid && row_with_hidden_label.is_none() && piece.place().any(is_real) {
            row_with_hidden_label = Some(piece.row);
        }
        Ok::<_, Infallible>(())
    });
    row_with_hidden_label
}

/// Copies the ids of real tokens, whatever their value.
pub fn labels_by_position<T: Token>(documents: &Documents<T>, ids: &[T], labels: &mut [T]) {
    let Ok(()) = documents.placement.write(labels, 1, T::IGNORE, |_, piece, labels| {
        let ids = &ids[piece.place()];
        match documents.attention {
            None => labels.copy_from_slice(ids),
            Some(attention) => vectorized(
                #[inline(always)]
                || {
                    let tokens = ids.iter().zip(&attention[piece.place()]);
                    for (label, (&id, &flag)) in labels.iter_mut().zip(tokens) {
                        *label = if flag == T::zeroed() { T::IGNORE } else { id };
                    }
                },
            ),
        }
        Ok::<_, Infallible>(())
    });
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

/// Hides each shifted label whose token has the value `hidden` in `column`. The token of a
/// document's last one is not there, so it goes with the token before it.
pub fn hide_shifted<T: Token>(placement: &Placement, shifted: &mut [T], column: &[T], hidden: T) {
    for place in placement.documents().map(|document| document.place) {
        for at in place.clone().filter(|at| column[(at + 1).min(place.end - 1)] == hidden) {
            shifted[at] = T::IGNORE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::on_every_path;

    #[test]
    fn a_real_token_equal_to_the_pad_id_is_reported_or_kept() {
        on_every_path(|| {
            let ids = [5_i64, 9, 9, 6, 7, 9];
            let placement = Placement::stacked("ids", 2, 3).unwrap();
            let documents = Documents::new(&placement, Some(&[1, 0, 0, 1, 1, 1])).unwrap();
            let mut labels = [0; 6];
            assert_eq!(labels_by_id(&documents, &ids, 9, &mut labels), Some(1));
            assert_eq!(labels, [5, -100, -100, 6, 7, -100]);
            labels_by_position(&documents, &ids, &mut labels);
            assert_eq!(labels, [5, -100, -100, 6, 7, 9]);
        });
    }
}
