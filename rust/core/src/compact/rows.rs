//! Where the rows of a padded batch have the positions that matter.

use std::ops::Range;

use crate::error::try_vec;
use crate::placement::Piece;
use crate::{Error, Result};

pub struct Rows<'a> {
    pub(super) width: usize,
    pub(super) context_width: usize,
    /// Whether every position within the extents is attended to, so that no mask need be kept.
    pub(super) are_solid: bool,
    extents: Vec<Range<usize>>,
    ids: Option<&'a [i64]>,
    contexts: Vec<usize>,
}

impl<'a> Rows<'a> {
    /// `attended` is the attention mask, and `read` marks the outputs that the loss reads.
    ///
    /// `None` if an output is needed whose query has no key to look at. What a model gives there
    /// depends on the batch's width.
    pub fn new(attended: &[u8], read: Option<&[u8]>, width: usize) -> Result<Option<Self>> {
        if width == 0 || attended.is_empty() {
            return Ok(None);
        }
        if !attended.len().is_multiple_of(width) || read.is_some_and(|x| x.len() != attended.len())
        {
            return Err(mismatch());
        }
        let (mut extents, mut are_solid) = (try_vec(attended.len() / width)?, true);
        for (row, mask) in attended.chunks_exact(width).enumerate() {
            let Some(mut extent) = span(mask) else { return Ok(None) };
            match read.and_then(|read| span(&read[row * width..][..width])) {
                Some(read) if read.start < extent.start => return Ok(None),
                Some(read) => extent.end = extent.end.max(read.end),
                None => {}
            }
            are_solid &= !mask[extent.clone()].contains(&0);
            extents.push(extent);
        }
        let contexts = Vec::new();
        Ok(Some(Self { width, context_width: 0, are_solid, extents, ids: None, contexts }))
    }

    /// Lets rows share their prefixes.
    pub fn set_ids(&mut self, ids: &'a [i64]) -> Result<()> {
        if ids.len() != self.count() * self.width {
            return Err(mismatch());
        }
        self.ids = Some(ids);
        Ok(())
    }

    /// Makes these a decoder's rows, given the encoder's attention mask.
    pub fn set_context(&mut self, attended: &[u8]) -> Result<()> {
        if attended.is_empty() || !attended.len().is_multiple_of(self.count()) {
            return Err(mismatch());
        }
        let width = attended.len() / self.count();
        let end = |mask| span(mask).map_or(width, |span| span.end);
        (self.contexts, self.context_width) =
            (attended.chunks_exact(width).map(end).collect(), width);
        Ok(())
    }

    pub(super) fn count(&self) -> usize {
        self.extents.len()
    }

    pub(super) fn extent(&self, row: usize) -> Range<usize> {
        self.extents[row].clone()
    }

    /// The row, without the first `shared` of its tokens.
    pub(super) fn piece(&self, row: usize, shared: usize) -> Piece {
        Piece::new(row, self.extents[row].start + shared..self.extents[row].end)
    }

    pub(super) fn context(&self, row: usize) -> usize {
        self.contexts.get(row).copied().unwrap_or(0)
    }

    pub(super) fn tokens(&self, row: usize) -> Option<&[i64]> {
        self.ids.map(|ids| &ids[row * self.width..][self.extent(row)])
    }
}

fn span(marks: &[u8]) -> Option<Range<usize>> {
    let is_set = |&mark: &u8| mark != 0;
    Some(marks.iter().position(is_set)?..marks.iter().rposition(is_set)? + 1)
}

fn mismatch() -> Error {
    Error::Batch("the columns to compact differ in shape".into())
}
