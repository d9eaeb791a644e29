//! Concatenates the columns of which a row has any number of entries, such as its images.

use std::convert::Infallible;

use fastcollate_core::columns::{MEDIA_TYPES, SEQ_LENGTHS, TOKEN_TYPES};
use fastcollate_core::element::Element;
use fastcollate_core::error::try_push;
use fastcollate_core::media::{self, Join, Rule};
use fastcollate_core::placement::Placement;
use fastcollate_core::shape::Shape;
use fastcollate_core::typing::Typing;
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::job::Job;
use super::placed::Placed;
use super::token_lengths::{TokenLengths, sequences};
use crate::error::Result;
use crate::input::cells::{Cells, Holds};
use crate::input::copy::{Fault, Leniency, copy};
use crate::input::table::{Column, Table};
use crate::input::value::Value;
use crate::output::{Output, misfit};

/// Fills in the columns whose places `job` kept, or removes those in which no row has anything.
pub fn concatenate<'py>(table: &Table<'py>, job: &Job<'_, 'py>, placed: &mut Placed) -> Result<()> {
    let is_given = |name: &str| table.get(name).is_some_and(|column| !column.is_blank());
    let has = |name: &str| {
        is_given(name) && (media::NAMES.contains(&name) || job.options.concatenates(name))
    };
    for column in table.columns.iter().filter(|column| job.options.concatenates(&column.name)) {
        let mut blocks = Blocks::new(&column.name, media::rule(&column.name, has));
        for (row, value) in column.values(table.rows)?.into_iter().enumerate() {
            // A pack has a list, with an item for each of its documents.
            blocks.add(row, value, is_given(SEQ_LENGTHS))?;
        }
        let columns = placed.columns.bind(job.py());
        if blocks.found.is_empty() {
            columns.del_item(&column.key)?;
        } else if blocks.rule.join == Join::Tokens {
            let output = blocks.write_by_token(table, job, placed)?;
            columns.set_item(&column.key, output.finish(job.py())?)?;
        } else {
            let Joined { output, counts, .. } = blocks.write(table.rows, job)?;
            columns.set_item(&column.key, output.finish(job.py())?)?;
            placed.entries.push((column.name.clone(), counts));
        }
    }
    Ok(())
}

/// A processor gives token types to rows with images. Rows that lack them are all text.
pub fn complete_types(table: &mut Table<'_>, ids: usize) -> Result<()> {
    for name in [TOKEN_TYPES, MEDIA_TYPES] {
        let is_partial =
            |&at: &usize| !table.columns[at].is_complete() && !table.columns[at].is_blank();
        let Some(at) = table.position(name).filter(is_partial) else { continue };
        let (key, tokens) = (
            table.columns[at].key.clone(),
            TokenLengths::new(&mut table.columns[ids].numbers()?, 1)?,
        );
        let mut values = table.columns[at].values(table.rows)?;
        for (value, &length) in values.iter_mut().zip(&tokens.lengths) {
            if matches!(value, Value::None) {
                *value =
                    Value::Items(PyList::new(key.py(), std::iter::repeat_n(0, length))?.into_any());
            }
        }
        table.columns[at] = Column::of_values(key, values);
    }
    Ok(())
}

/// A column whose cells have been concatenated.
struct Joined {
    output: Output,
    dims: Vec<usize>,
    /// How many entries each row has.
    counts: Vec<usize>,
}

/// The runs of entries that a column's cells hold, each with its row.
struct Blocks<'a, 'py> {
    name: &'a str,
    rule: Rule,
    found: Vec<(usize, Value<'py>)>,
}

impl<'a, 'py> Blocks<'a, 'py> {
    fn new(name: &'a str, rule: Rule) -> Self {
        Self { name, rule, found: Vec::new() }
    }

    fn add(&mut self, row: usize, value: Value<'py>, is_nested: bool) -> Result<()> {
        if matches!(value, Value::None) || value.length() == Some(0) {
            return Ok(());
        }
        let mut cells = Cells::new(self.name, 1)?;
        let holds =
            cells.push(&value).map_err(|failure| failure.restated(|_, problem| (row, problem)))?;
        let is_nested = is_nested || self.rule.is_list_of_cells(&cells.shapes[0]);
        match (value.length(), holds) {
            (Some(length), _) if is_nested => (0..length).try_for_each(|at| {
                self.add(row, value.item(at).map_err(|fault| fault.at(row, self.name))?, false)
            }),
            (_, Holds::Other(found)) => {
                let problem = format!(
                    "expected numbers, found {}; run the processor on it",
                    found.describe()
                );
                Err(Error::cell(row, self.name, problem).into())
            }
            (_, Holds::Nothing) => Ok(()),
            (_, Holds::Numbers) => Ok(try_push(&mut self.found, (row, value))?),
        }
    }

    /// Writes a column that has items for each token, as Mllama's `cross_attention_mask` does.
    fn write_by_token(
        &self,
        table: &Table<'py>,
        job: &Job<'_, 'py>,
        placed: &Placed,
    ) -> Result<Output> {
        let is_padded = !placed.shares_lines
            && !placed.has_packs
            && table.get(SEQ_LENGTHS).is_none_or(Column::is_blank);
        let placement = placed.placement.as_ref().filter(|_| is_padded).ok_or_else(|| {
            let problem = "this model reads one row's images on each line of a batch, so packs \
                           are unsupported; leave out layout= and pack=, and don't pack the rows";
            Error::column(self.name, problem)
        })?;
        let (_, tokens) = sequences(table, job.options.ids.to_str()?)?;
        for (row, value) in &self.found {
            let mut cell = Cells::new(self.name, 1)?;
            cell.push(value)?;
            let (shape, length) = (cell.shapes[0], tokens.lengths[*row]);
            if shape.dims().nth(shape.depth().wrapping_sub(3)) != Some(length) || shape.depth() > 4
            {
                let problem = format!("{shape} for {length} {}; align them", tokens.name());
                return Err(Error::cell(*row, self.name, problem).into());
            }
        }
        let joined = self.write(table.rows, job)?;
        let dims = [&placement.dims(), &joined.dims[2..]].concat();
        let mut output = Output::new(self.name, joined.output.dtype(), &dims)?;
        place_items(&joined, placement, output.values());
        Ok(output)
    }

    fn write(&self, rows: usize, job: &Job<'_, 'py>) -> Result<Joined> {
        let mut cells = Cells::new(self.name, self.found.len())?;
        self.found.iter().try_for_each(|(_, value)| cells.push(value).map(drop))?;
        let (entry, lengths) = media::measure(self.rule, &cells.shapes)
            .map_err(|(block, problem)| Error::cell(self.found[block].0, self.name, problem))?;
        let mut counts = vec![0_usize; rows];
        self.found.iter().zip(&lengths).for_each(|((row, _), length)| counts[*row] += length);
        // How many entries of padding come before each row, and how many there are in all.
        let mut blanks = vec![0];
        for count in &mut counts {
            let is_blank = matches!(self.rule.join, Join::Rows | Join::Tokens) && *count == 0;
            blanks.push(blanks[blanks.len() - 1] + usize::from(is_blank));
            *count += usize::from(is_blank);
        }
        let entries = if self.rule.join == Join::LastAxis { 1 } else { counts.iter().sum() };
        let dims: Vec<usize> = [entries].into_iter().chain(entry).collect();
        let mut dtype = job.dtypes.choose(Typing::Keep, &cells.leaves);
        loop {
            let mut output = Output::new(self.name, dtype, &dims)?;
            let blocks = cells.shapes.iter().copied().zip(lengths.iter().copied());
            let (row, value) = match with_element!(dtype, T => self.copy::<T>(blocks, &blanks, &dims, output.values()))
            {
                Ok(()) => return Ok(Joined { output, dims, counts }),
                Err((row, Fault::Misfit(value))) => (row, value),
                Err((row, fault)) => return Err(fault.at(row, self.name)),
            };
            let wider = job.dtypes.widen(Typing::Keep, dtype, value);
            dtype = wider.ok_or_else(|| misfit(Some(row), self.name, value, dtype))?;
        }
    }

    fn copy<T: Element>(
        &self,
        blocks: impl Iterator<Item = (Shape, usize)>,
        blanks: &[usize],
        dims: &[usize],
        out: &mut [T],
    ) -> std::result::Result<(), (usize, Fault)> {
        if self.rule.join == Join::LastAxis {
            let (width, mut start) = (dims[dims.len() - 1], 0);
            for ((row, value), (shape, _)) in self.found.iter().zip(blocks) {
                copy_beside(value, &shape, (start, width), out).map_err(|fault| (*row, fault))?;
                start += shape.dim(shape.depth() - 1);
            }
            return Ok(());
        }
        let size: usize = dims[1..].iter().product();
        let (mut entries, mut written) = (0, 0);
        for ((row, value), (shape, length)) in self.found.iter().zip(blocks) {
            let start = (entries + blanks[*row]) * size;
            out[written..start].fill(T::zeroed());
            (entries, written) = (entries + length, start + length * size);
            let inner = &dims[(1 + dims.len() - shape.depth()).min(dims.len())..];
            copy_padded(value, &shape, inner, &mut out[start..written])
                .map_err(|fault| (*row, fault))?;
        }
        out[written..].fill(T::zeroed());
        Ok(())
    }
}

/// Moves each row's items to the places of its tokens. No two rows may share a line.
///
/// Padding on the right repeats the last token's item, as Mllama's processor has it.
fn place_items(joined: &Joined, placement: &Placement, out: &mut [u8]) {
    let size = joined.dims[2..].iter().product::<usize>() * joined.output.dtype().size();
    let (items, longest) = (joined.output.written::<u8>(), joined.dims[1]);
    let Ok(()) = placement.write(out, size, 0, |_, piece, slots| {
        // A row of text may be longer than every row with images, and has only zeros.
        if piece.take.end > longest {
            slots.fill(0);
        } else {
            let start = (piece.row * longest + piece.take.start) * size;
            slots.copy_from_slice(&items[start..start + slots.len()]);
        }
        Ok::<_, Infallible>(())
    });
    for document in placement.documents().filter(|document| !document.place.is_empty()) {
        let end = document.place.end;
        for at in end..end.next_multiple_of(placement.width()) {
            out.copy_within((end - 1) * size..end * size, at * size);
        }
    }
}

/// Copies a value into `out`, whose last axis is `width` long, from `start` on that axis.
fn copy_beside<T: Element>(
    value: &Value<'_>,
    shape: &Shape,
    (start, width): (usize, usize),
    out: &mut [T],
) -> std::result::Result<(), Fault> {
    if shape.depth() == 1 {
        return copy_padded(value, shape, &[], &mut out[start..start + shape.length()]);
    }
    if value.length() != Some(shape.length()) {
        return Err(Fault::bad("its lists differ in length"));
    }
    let size = out.len() / shape.length().max(1);
    let mut slots = out.chunks_exact_mut(size.max(1)).enumerate();
    slots.try_for_each(|(at, slots)| {
        copy_beside(&value.item(at)?, &shape.item(), (start, width), slots)
    })
}

/// Copies a value whose items are to have the shape `inner`, and fills what is left with zeros.
fn copy_padded<T: Element>(
    value: &Value<'_>,
    shape: &Shape,
    inner: &[usize],
    out: &mut [T],
) -> std::result::Result<(), Fault> {
    let (size, item) = (inner.iter().product::<usize>(), shape.item());
    let items = if shape.depth() == 0 { 1 } else { shape.length() };
    let (used, rest) = out.split_at_mut(items * size);
    rest.fill(T::zeroed());
    if item.dims().eq(inner.iter().copied()) {
        return copy(value, shape, 0..items, used, Leniency { coerces: false, none: None });
    }
    if value.length() != Some(items) {
        return Err(Fault::bad("its lists differ in length"));
    }
    let mut slots = used.chunks_exact_mut(size.max(1)).enumerate();
    slots.try_for_each(|(at, slots)| copy_padded(&value.item(at)?, &item, &inner[1..], slots))
}
