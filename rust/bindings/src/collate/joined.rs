//! Lays documents out on the lines of a batch, and writes the columns that come from the rows.

use std::rc::Rc;

use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::error::{try_collect, try_vec};
use fastcollate_core::flatten::{fill_padding, hide_first_tokens};
use fastcollate_core::shape::check_size;
use fastcollate_core::typing::{Dtypes, Typing};
use fastcollate_core::{Error, with_element};

use super::documents::Documents;
use super::tokens::Tokens;
use crate::error::Result;
use crate::input::cells::Cells;
use crate::output::{Dense, Output, Segment};

pub const IGNORE: Scalar = Scalar::Int(-100);

/// Which rows share a line.
#[derive(Clone, Copy)]
pub enum Sharing {
    All,
    None,
    /// As many in a row as fit the capacity.
    Fitting,
}

#[derive(Clone, Copy)]
pub enum Extent {
    /// The longest line, rounded up to a multiple of this.
    Multiple(usize),
    Capacity(usize),
}

pub struct Joined {
    pub tokens: Tokens,
    segments: Rc<Vec<Segment>>,
    /// How many documents each row has.
    pub counts: Vec<usize>,
    pub width: usize,
    /// The count of tokens on each line.
    pub ends: Vec<usize>,
    /// The start of each document and of each line's padding, through all lines; then the size.
    pub offsets: Vec<usize>,
    pub dtypes: Dtypes,
}

/// The first row of each line, then the count of rows.
fn break_lines(documents: &Documents, sharing: Sharing, capacity: usize) -> Result<Vec<usize>> {
    let starts = &documents.row_starts;
    let mut firsts = try_vec(starts.len())?;
    firsts.push(0);
    for (row, extent) in starts.windows(2).enumerate() {
        let length = extent[1] - extent[0];
        if length > capacity {
            let problem = format!(
                "{length} values, more than capacity={capacity}; raise it, or pack to that length"
            );
            return Err(Error::cell(row, &documents.tokens.name, problem).into());
        }
        let breaks = match sharing {
            Sharing::All => false,
            Sharing::None => row > 0,
            Sharing::Fitting => extent[1] - starts[firsts[firsts.len() - 1]] > capacity,
        };
        if breaks {
            firsts.push(row);
        }
    }
    firsts.push(starts.len() - 1);
    Ok(firsts)
}

impl Joined {
    pub fn new(
        documents: Documents,
        sharing: Sharing,
        extent: Extent,
        dtypes: Dtypes,
    ) -> Result<Self> {
        let capacity = if let Extent::Capacity(capacity) = extent { capacity } else { usize::MAX };
        let firsts = break_lines(&documents, sharing, capacity)?;
        let Documents { tokens, mut segments, row_starts, starts, counts, .. } = documents;
        let ends = firsts.windows(2).map(|rows| row_starts[rows[1]] - row_starts[rows[0]]);
        let ends = try_collect(ends)?;
        let width = match extent {
            Extent::Capacity(capacity) => capacity,
            Extent::Multiple(multiple) => round_up(ends.iter().copied(), multiple),
        };
        check_size(&tokens.name, &[ends.len(), width])?;

        let mut offsets = try_vec(starts.len() + ends.len() + 1)?;
        let (mut starts, mut rest) =
            (starts.into_iter().peekable(), segments.iter_mut().peekable());
        for (line, (rows, &end)) in firsts.windows(2).zip(&ends).enumerate() {
            let shift = line * width - row_starts[rows[0]];
            while let Some(segment) = rest.next_if(|segment| segment.row < rows[1]) {
                segment.at += shift;
            }
            while let Some(start) = starts.next_if(|&start| start < row_starts[rows[1]]) {
                offsets.push(start + shift);
            }
            if end < width {
                offsets.push(line * width + end);
            }
        }
        offsets.push(ends.len() * width);
        Ok(Self { tokens, segments: Rc::new(segments), counts, width, ends, offsets, dtypes })
    }

    pub fn output(&self, name: &str, dtype: DType) -> Result<Output> {
        Output::new(name, dtype, &[self.ends.len(), self.width])
    }

    /// Writes a column that has one number for each position of a row.
    pub fn join(&self, cells: Cells<'_>, pad: Option<Scalar>) -> Result<Output> {
        self.write(cells, self.segments.clone(), pad)
    }

    fn write(
        &self,
        cells: Cells<'_>,
        segments: Rc<Vec<Segment>>,
        pad: Option<Scalar>,
    ) -> Result<Output> {
        let short = self.ends.iter().position(|&end| end < self.width);
        if let (Some(line), None) = (short, pad) {
            let problem = format!(
                "{} values need padding to {}, but pad_token_id is None; \
                 set it, for example to tokenizer.eos_token_id",
                self.ends[line], self.width
            );
            return Err(Error::column(&cells.name, problem).into());
        }
        let (typing, dims) = (Typing::Exactly(self.dtypes.long), [self.ends.len(), self.width]);
        Dense::new(cells, typing, segments, &dims, short.and(pad))?.write(self.dtypes)
    }

    /// The rows' own labels, or else a copy of the ids.
    ///
    /// A row's labels are one for each of its positions, or one for each of its real tokens.
    pub fn labels(&self, given: Option<Cells<'_>>, ids: &mut Output) -> Result<Output> {
        let Some(mut labels) = given else {
            let mut copy = self.output("labels", self.dtypes.long)?;
            copy.values::<u8>().copy_from_slice(ids.values());
            self.set_padding(&mut copy, IGNORE)?;
            return Ok(copy);
        };
        labels.squeeze(|_, shape| shape.depth() == 2)?;
        labels.require_flat()?;
        let mut segments = try_collect(self.segments.iter().cloned())?;
        for group in segments.chunk_by_mut(|a, b| a.row == b.row) {
            let (row, start) = (group[0].row, group[0].at);
            let real: usize = group.iter().map(|segment| segment.take.len()).sum();
            match labels.shapes[row].length() {
                length if length == self.tokens.lengths[row] => {}
                length if length == real => {
                    for Segment { take, at, .. } in group {
                        *take = *at - start..*at - start + take.len();
                    }
                }
                _ => return Err(self.tokens.unaligned(&labels, row).into()),
            }
        }
        self.write(labels, Rc::new(segments), Some(IGNORE))
    }

    /// Gives the first token of each document the label `separator`.
    pub fn separate(&self, labels: &mut Output, separator: Scalar) -> Result<()> {
        with_element!(self.dtypes.long, T => {
            hide_first_tokens::<T>(labels.values(), &self.offsets, fit("separator_id", separator)?);
        });
        if separator == IGNORE { Ok(()) } else { self.set_padding(labels, IGNORE) }
    }

    /// Overwrites the padding in a column of the long type.
    pub fn set_padding(&self, column: &mut Output, value: Scalar) -> Result<()> {
        with_element!(self.dtypes.long, T => {
            fill_padding::<T>(column.values(), self.width, &self.ends, fit("padding", value)?);
        });
        Ok(())
    }
}

/// The longest of `lengths` rounded up, or a width that the limit on a column refuses.
pub fn round_up(lengths: impl Iterator<Item = usize>, multiple: usize) -> usize {
    lengths.max().unwrap_or(0).checked_next_multiple_of(multiple.max(1)).unwrap_or(usize::MAX)
}

pub fn fit<T: Element>(option: &str, value: Scalar) -> Result<T> {
    let misfit = || Error::Batch(format!("{option} {value} does not fit {}", T::DTYPE)).into();
    T::from_scalar(value).ok_or_else(misfit)
}
