//! A chosen plan, and the arrays that take a batch to its parts and their outputs back.

use super::{Lines, Rows, Way, size_of};
use crate::Result;
use crate::boundaries::Boundaries;
use crate::error::try_vec;
use crate::placement::Placement;

#[derive(Debug)]
pub struct Plan {
    pub way: Way,
    /// The batch's price in time, divided by the parts'.
    pub gain: f64,
    pub parts: Vec<Placement>,
    /// How many of the encoder's positions each part needs.
    pub contexts: Vec<usize>,
    /// For each position of the batch, the slot that has its output, or -1 if none does.
    pub slots: Vec<i64>,
    batch_width: usize,
}

#[expect(clippy::cast_possible_wrap, reason = "positions are those of arrays in memory")]
impl Plan {
    pub(super) fn new(way: Way, gain: f64, lines: &[Lines], rows: &Rows) -> Result<Self> {
        let place = |lines: &Lines| Placement::of_lines("input_ids", lines);
        let parts = lines.iter().map(place).collect::<Result<Vec<_>>>()?;
        let (batch_width, mut first) = (rows.width, 0);
        let mut slots = try_vec(rows.count() * batch_width)?;
        slots.resize(rows.count() * batch_width, -1);
        for part in &parts {
            let mut before = 0;
            for piece in part.pieces() {
                let (row, start) = (piece.row * batch_width, rows.extent(piece.row).start);
                if piece.take.start > start {
                    slots.copy_within(before + start..before + piece.take.start, row + start);
                }
                for (slot, at) in slots[row..][piece.take.clone()].iter_mut().zip(piece.place()) {
                    *slot = (first + at) as i64;
                }
                before = row;
            }
            first += part.dims().iter().product::<usize>();
        }
        let contexts = lines.iter().map(|lines| size_of(lines, rows).context).collect();
        Ok(Self { way, gain, parts, contexts, slots, batch_width })
    }

    /// For each slot of a part, the position of the batch that goes there. Padding, which sees
    /// only itself and is never read, repeats the part's first.
    pub fn sources(&self, part: usize, out: &mut [i64]) {
        let placement = &self.parts[part];
        let start = |row: usize, column: usize| (row * self.batch_width + column) as i64;
        let pad = placement.pieces().first().map_or(0, |piece| start(piece.row, piece.take.start));
        let Ok(()) = placement.write(out, 1, pad, |_, piece, slots| {
            for (slot, position) in slots.iter_mut().zip(start(piece.row, piece.take.start)..) {
                *slot = position;
            }
            Ok::<_, std::convert::Infallible>(())
        });
    }

    /// A part's mask, of shape (lines, width, width): 1 where a query must not see a key.
    pub fn hidden(&self, part: usize, is_causal: bool, out: &mut [u8]) -> Result<()> {
        let (placement, width) = (&self.parts[part], self.parts[part].width());
        Boundaries::new(placement)?.block_mask(out, is_causal, 1);
        let size = |placement: &Placement| placement.dims().iter().product::<usize>();
        let first: usize = self.parts[..part].iter().map(size).sum();
        for piece in placement.pieces().iter().filter(|piece| piece.take.start > 0) {
            let before = self.slots[piece.row * self.batch_width + piece.take.start - 1];
            // A branch also sees what the last token of its prefix sees.
            if let Ok(parent) = usize::try_from(before).map(|slot| (slot - first) * width) {
                for query in piece.place() {
                    out.copy_within(parent..parent + piece.at % width, query * width);
                }
            }
        }
        Ok(())
    }
}
