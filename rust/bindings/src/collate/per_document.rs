//! Gives each document its part of a column that is not per token.
//!
//! Packing turns such a column into a list in each pack, with an item for each document.

use fastcollate_core::Error;
use fastcollate_core::error::try_vec;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::arrangement::Arrangement;
use crate::error::Result;
use crate::input::cells::Cells;

pub struct PerDocument<'a> {
    counts: &'a [usize],
    has_packs: bool,
    /// For each document, its row and its index in that row.
    origins: Vec<(usize, usize)>,
}

impl<'a> PerDocument<'a> {
    /// Lists the batch's documents, or returns `None` if it is a batch of whole rows.
    ///
    /// Empty documents are left out unless `keeps_empty`, since joined lines keep no trace of them.
    pub fn of(arrangement: &'a Arrangement, keeps_empty: bool) -> Result<Option<Self>> {
        let Some(counts) = &arrangement.counts else { return Ok(None) };
        let mut origins = try_vec(arrangement.placement.pieces().len())?;
        let mut before = None;
        for document in arrangement.placement.documents() {
            let nth = before.filter(|&(row, _)| row == document.row).map_or(0, |(_, nth)| nth + 1);
            before = Some((document.row, nth));
            origins.extend(before.filter(|_| keeps_empty || !document.place.is_empty()));
        }
        Ok(Some(Self { counts, has_packs: arrangement.has_packs, origins }))
    }

    /// Leaves one document of each row, for a value that is not to be repeated.
    pub fn once_for_each_row(&mut self) {
        self.origins.dedup_by_key(|&mut (row, _)| row);
        self.has_packs = false;
    }

    pub fn has_an_item_for_each(&self, cells: &Cells<'_>) -> bool {
        let mut shapes = cells.shapes.iter().zip(self.counts);
        shapes.all(|(shape, &count)| shape.depth() > 0 && shape.length() == count)
    }

    /// Calls `write` with a cell for each document: the document's item if `has_items`, or else the
    /// whole cell of its row.
    pub fn numbers<'py, R>(
        &self,
        cells: &Cells<'py>,
        has_items: bool,
        write: impl FnOnce(Cells<'py>) -> Result<R>,
    ) -> Result<R> {
        let is_shared = |row: &usize| self.counts[*row] > 1 && cells.shapes[*row].depth() > 0;
        if let Some(row) = (0..self.counts.len()).find(is_shared).filter(|_| !has_items) {
            let problem = format!(
                "{} in a pack of {} documents; give it an item for each token or for each \
                 document, or remove the column",
                cells.shapes[row], self.counts[row]
            );
            return Err(Error::cell(row, &cells.name, problem).into());
        }
        let item = |&(row, nth): &(usize, usize)| {
            (row, (has_items && self.counts[row] > 0).then_some(nth))
        };
        let written = cells.regrouped(self.origins.iter().map(item)).and_then(write);
        written.map_err(|failure| failure.restated(|nth, problem| (self.origins[nth].0, problem)))
    }

    pub fn objects<'py>(&self, cells: &Bound<'py, PyList>) -> Result<Bound<'py, PyList>> {
        let is_listed = |(cell, &count): (Bound<'_, PyAny>, &usize)| {
            cell.cast::<PyList>().is_ok_and(|items| items.len() == count)
        };
        let has_items = self.has_packs && cells.iter().zip(self.counts).all(is_listed);
        let list = PyList::empty(cells.py());
        for &(row, nth) in &self.origins {
            let cell = cells.get_item(row)?;
            list.append(if has_items && self.counts[row] > 0 {
                cell.get_item(nth)?
            } else {
                cell
            })?;
        }
        Ok(list)
    }
}
