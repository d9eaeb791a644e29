//! Each row's number of tokens, which the other per-token columns must match.

use fastcollate_core::Error;
use fastcollate_core::error::try_collect;
use fastcollate_core::treatment::{Ids, first_unaligned, item_shape};

use crate::error::Result;
use crate::input::cells::Cells;
use crate::input::table::Table;

pub struct TokenLengths {
    /// `None` if the rows have no ids.
    name: Option<String>,
    pub lengths: Vec<usize>,
    /// The rows whose ids came as (1, n), as from `tokenizer(text, return_tensors="pt")`.
    pub is_wrapped: Vec<bool>,
    /// Whether each id is one number or one frame of features, and not a sequence of ids.
    pub is_flat: bool,
}

/// A column of numbers, unless the rows lack it or it is `None` in all of them.
pub fn optional<'py>(table: &Table<'py>, name: &str) -> Result<Option<Cells<'py>>> {
    match table.get(name) {
        Some(column) if !column.is_blank() => column.numbers().map(Some),
        _ => Ok(None),
    }
}

/// A column that must have one sequence in each row, and its lengths.
pub fn sequences<'py>(table: &Table<'py>, name: &str) -> Result<(Cells<'py>, TokenLengths)> {
    let mut cells = table.columns[table.require(name)?].numbers()?;
    let tokens = TokenLengths::new(&mut cells, 1)?;
    cells.require_flat()?;
    Ok((cells, tokens))
}

impl TokenLengths {
    /// Measures each row's ids, which have `axes` dimensions: one, or two for frames of features.
    pub fn new(ids: &mut Cells<'_>, axes: usize) -> Result<Self> {
        let is_wrapped = ids.shapes.iter().map(|s| s.depth() == axes + 1 && s.length() == 1);
        let is_wrapped = try_collect(is_wrapped)?;
        ids.squeeze(|row, _| is_wrapped[row])?;
        let is_flat = item_shape(&ids.name, &ids.shapes)?.depth() == 0 || axes > 1;
        let (name, lengths) = (Some(ids.name.clone()), try_collect(ids.lengths())?);
        Ok(Self { name, lengths, is_wrapped, is_flat })
    }

    pub fn of_lengths(name: Option<String>, lengths: Vec<usize>) -> Result<Self> {
        let is_wrapped = try_collect(lengths.iter().map(|_| false))?;
        Ok(Self { name, lengths, is_wrapped, is_flat: true })
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("ids")
    }

    pub fn ids(&self) -> Ids<'_> {
        Ids { name: self.name.as_deref(), lengths: &self.lengths }
    }

    /// Drops the first axis of cells of shape (1, n, ...), where the ids had it too, or anywhere
    /// in a column that is known to be per token.
    pub fn squeeze_batch_axis(&self, cells: &mut Cells<'_>, is_per_token: bool) -> Result<()> {
        cells.squeeze(|row, shape| {
            let fits = shape.depth() > 1 && shape.dim(1) == self.lengths[row];
            fits && (self.is_wrapped[row] || is_per_token && shape.depth() == 2 && self.is_flat)
        })
    }

    pub fn is_aligned(&self, cells: &Cells<'_>) -> bool {
        first_unaligned(&cells.shapes, &self.lengths).is_none()
    }

    /// Refuses a column that does not have one item for each token.
    pub fn require_aligned<'py>(&self, mut cells: Cells<'py>) -> Result<Cells<'py>> {
        self.squeeze_batch_axis(&mut cells, true)?;
        match first_unaligned(&cells.shapes, &self.lengths) {
            Some(row) => Err(self.length_error(&cells, row, "").into()),
            None => Ok(cells),
        }
    }

    /// Refuses a column that does not have one number for each token.
    pub fn per_token<'py>(&self, cells: Cells<'py>) -> Result<Cells<'py>> {
        let cells = self.require_aligned(cells)?;
        cells.require_flat().map(|()| cells)
    }

    pub fn length_error(&self, cells: &Cells<'_>, row: usize, more_advice: &str) -> Error {
        let (found, length, ids) = (cells.shapes[row], self.lengths[row], self.name());
        Error::cell(
            row,
            &cells.name,
            format!("{found} for {length} {ids}; align them{more_advice}"),
        )
    }
}
