//! Finds the real tokens of each row, and the documents in a row that is a pack.

use std::ops::Range;

use fastcollate_core::Error;
use fastcollate_core::error::{try_push, try_vec};
use fastcollate_core::flatten::{real_runs, restarts};
use fastcollate_core::shape::check_size;

use super::rules::ATTENTION;
use super::tokens::Tokens;
use crate::error::Result;
use crate::input::cells::Cells;
use crate::input::table::Table;
use crate::output::Segment;

/// The rows' real tokens, as if laid end to end.
pub struct Documents {
    pub tokens: Tokens,
    pub segments: Vec<Segment>,
    /// The start of each row, then the total.
    pub row_starts: Vec<usize>,
    /// The start of each document. None is empty.
    pub starts: Vec<usize>,
    /// How many documents each row has.
    pub counts: Vec<usize>,
    pub has_lengths: bool,
    pub has_positions: bool,
}

/// A column of numbers, unless the rows lack it or it is `None` in all of them.
pub fn optional<'py>(table: &Table<'py>, name: &str) -> Result<Option<Cells<'py>>> {
    match table.get(name) {
        Some(column) if !column.is_blank() => column.numbers().map(Some),
        _ => Ok(None),
    }
}

/// A column that must have one sequence in each row, and its lengths.
pub fn sequences<'py>(table: &Table<'py>, name: &str) -> Result<(Cells<'py>, Tokens)> {
    let mut cells = table.columns[table.require(name)?].numbers()?;
    let tokens = Tokens::new(&mut cells)?;
    cells.require_flat()?;
    Ok((cells, tokens))
}

/// Checks that a column has one number for each token.
pub fn per_token<'py>(tokens: &Tokens, mut cells: Cells<'py>) -> Result<Cells<'py>> {
    tokens.unwrap(&mut cells, true)?;
    tokens.require_aligned(&cells)?;
    cells.require_flat().map(|()| cells)
}

impl Documents {
    /// A document starts wherever either `seq_lengths` or `position_ids` says so.
    pub fn find(table: &Table<'_>, tokens: Tokens) -> Result<Self> {
        let aligned = |name| optional(table, name)?.map(|c| per_token(&tokens, c)).transpose();
        let (attention, positions) = (aligned(ATTENTION)?, aligned("position_ids")?);
        let mut lengths = optional(table, "seq_lengths")?;
        if let Some(lengths) = &mut lengths {
            lengths.squeeze(|_, shape| shape.depth() == 2)?;
            check_size(&lengths.name, &[lengths.lengths().fold(0, usize::saturating_add)])?;
        }
        check_size(&tokens.name, &[tokens.lengths.iter().copied().fold(0, usize::saturating_add)])?;

        let (mut segments, mut starts) = (try_vec(table.rows)?, try_vec(table.rows)?);
        let (mut row_starts, mut counts) = (try_vec(table.rows + 1)?, try_vec(table.rows)?);
        let (mut scratch, mut cuts, mut total) = (Vec::new(), Vec::new(), 0);
        for (row, &length) in tokens.lengths.iter().enumerate() {
            let (start, first) = (total, segments.len());
            let mut add = |take: Range<usize>| {
                let at = total;
                total += take.len();
                try_push(&mut segments, Segment { row, take, at })
            };
            match &attention {
                Some(mask) => real_runs(mask.integers(row, &mut scratch)?).try_for_each(add)?,
                None => add(0..length)?,
            }
            let real = Row { number: row, length, runs: &segments[first..], place: start..total };
            cuts.clear();
            try_push(&mut cuts, start)?;
            if let Some(lengths) = &lengths {
                real.cut_by_lengths(lengths, &mut scratch, &mut cuts)?;
            }
            if let Some(positions) = &positions {
                real.cut_by_positions(positions.integers(row, &mut scratch)?, &mut cuts)?;
            }
            cuts.sort_unstable();
            cuts.dedup();
            cuts.retain(|&cut| cut < total);
            cuts.iter().try_for_each(|&cut| try_push(&mut starts, cut))?;
            row_starts.push(start);
            counts.push(cuts.len());
        }
        if total == 0 {
            return Err(Error::column(&tokens.name, "every row of the batch is empty").into());
        }
        row_starts.push(total);
        let (has_lengths, has_positions) = (lengths.is_some(), positions.is_some());
        Ok(Self { tokens, segments, row_starts, starts, counts, has_lengths, has_positions })
    }
}

/// One row, whose real tokens are `runs` and go to `place`.
struct Row<'a> {
    number: usize,
    length: usize,
    runs: &'a [Segment],
    place: Range<usize>,
}

impl Row<'_> {
    /// Where the first real token at or after the row's position `at` goes.
    fn destination(&self, at: usize) -> usize {
        let run = self.runs.get(self.runs.partition_point(|run| run.take.end <= at));
        run.map_or(self.place.end, |run| run.at + at.saturating_sub(run.take.start))
    }

    /// In a row that came padded, the lengths may count the padding or leave it out.
    fn cut_by_lengths(
        &self,
        cells: &Cells<'_>,
        scratch: &mut Vec<i64>,
        cuts: &mut Vec<usize>,
    ) -> Result<()> {
        let refuse = |found: String| {
            let advice = "give the length of each document in the row";
            Err(Error::cell(self.number, &cells.name, format!("{found}; {advice}")).into())
        };
        if cells.shapes[self.number].depth() != 1 {
            return refuse(format!("{}, not a list of lengths", cells.shapes[self.number]));
        }
        let lengths = cells.integers(self.number, scratch)?;
        if let Some(length) = lengths.iter().find(|&&length| length < 0) {
            return refuse(format!("a length of {length}"));
        }
        let lengths = lengths.iter().map(|&length| usize::try_from(length).unwrap_or(usize::MAX));
        let sum = lengths.clone().fold(0, usize::saturating_add);
        if sum != self.length && sum != self.place.len() {
            return refuse(format!("lengths that add up to {sum}, for {} input_ids", self.length));
        }
        let mut end = 0;
        for length in lengths {
            end += length;
            let cut =
                if sum == self.length { self.destination(end) } else { self.place.start + end };
            try_push(cuts, cut)?;
        }
        Ok(())
    }

    fn cut_by_positions(&self, positions: &[i64], cuts: &mut Vec<usize>) -> Result<()> {
        let mut last = None;
        for run in self.runs {
            let positions = &positions[run.take.clone()];
            if positions.first().zip(last).is_some_and(|(first, last)| first <= last) {
                try_push(cuts, run.at)?;
            }
            restarts(positions).try_for_each(|at| try_push(cuts, run.at + at))?;
            last = positions.last();
        }
        Ok(())
    }
}
