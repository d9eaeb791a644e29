//! Joins rows end to end, for attention that needs no padding.

use std::rc::Rc;

use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::error::{try_collect, try_vec};
use fastcollate_core::flatten::{hide_first_tokens, positions, real_runs, row_numbers};
use fastcollate_core::mask::causal::hide;
use fastcollate_core::shape::check_size;
use fastcollate_core::typing::{Dtypes, Typing};
use fastcollate_core::{Error, with_element};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::rules::ATTENTION;
use super::tokens::Tokens;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Naming, Table};
use crate::input::value::scalar;
use crate::output::{Dense, Output, Segment};

/// The collator's own fields.
#[derive(FromPyObject)]
#[allow(clippy::struct_excessive_bools)]
pub struct Options<'py> {
    return_position_ids: bool,
    return_seq_idx: bool,
    return_flash_attn_kwargs: bool,
    position_ids_start: i64,
    keep_strings: bool,
    loss_mask: Option<String>,
    columns: Option<Vec<Bound<'py, PyAny>>>,
}

/// Where the real tokens of the rows go.
struct Joined {
    segments: Rc<Vec<Segment>>,
    /// The rows that have a token.
    rows: Vec<usize>,
    /// The start of each of those, then the total.
    offsets: Vec<usize>,
}

impl Joined {
    fn new(tokens: &Tokens, attention: Option<&Cells<'_>>) -> Result<Self> {
        let count = tokens.lengths.len();
        check_size(
            &tokens.name,
            &[tokens.lengths.iter().fold(0, |sum, &n| n.saturating_add(sum))],
        )?;
        let (mut segments, mut rows, mut offsets) =
            (try_vec(count)?, try_vec(count)?, try_vec(count + 1)?);
        let (mut scratch, mut total) = (Vec::new(), 0);
        for (row, &length) in tokens.lengths.iter().enumerate() {
            let start = total;
            let mut add = |take: std::ops::Range<usize>| {
                segments.try_reserve(1).map_err(|_| Error::OutOfMemory(size_of_val(&*segments)))?;
                let at = total;
                total += take.len();
                segments.push(Segment { row, take, at });
                Ok::<_, Error>(())
            };
            match attention {
                Some(mask) => real_runs(mask.integers(row, &mut scratch)?).try_for_each(add)?,
                None => add(0..length)?,
            }
            if total > start {
                rows.push(row);
                offsets.push(start);
            }
        }
        if total == 0 {
            return Err(Error::column(&tokens.name, "every row of the batch is empty").into());
        }
        offsets.push(total);
        Ok(Self { segments: Rc::new(segments), rows, offsets })
    }

    fn total(&self) -> usize {
        self.offsets[self.rows.len()]
    }

    fn longest(&self) -> usize {
        self.offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }

    fn join<'py>(&self, cells: Cells<'py>, typing: Typing) -> Result<Dense<'py>> {
        Dense::new(cells, typing, self.segments.clone(), &[1, self.total()], None)
    }

    /// Labels are one for each position of a row, or one for each of its real tokens.
    fn join_labels<'py>(
        &self,
        tokens: &Tokens,
        labels: Cells<'py>,
        typing: Typing,
    ) -> Result<Dense<'py>> {
        let mut segments = try_collect(self.segments.iter().cloned())?;
        for group in segments.chunk_by_mut(|a, b| a.row == b.row) {
            let (row, start) = (group[0].row, group[0].at);
            let real: usize = group.iter().map(|segment| segment.take.len()).sum();
            match labels.shapes[row].length() {
                length if length == tokens.lengths[row] => {}
                length if length == real => {
                    for Segment { take, at, .. } in group {
                        *take = *at - start..*at - start + take.len();
                    }
                }
                _ => return Err(tokens.unaligned(&labels, row).into()),
            }
        }
        Dense::new(labels, typing, Rc::new(segments), &[1, self.total()], None)
    }
}

/// Returns the batch's columns, and the names of the rows' columns.
#[pyfunction]
pub fn flatten<'py>(
    rows: &Bound<'py, PyAny>,
    options: Options<'py>,
    framework: Framework,
    separator: &Bound<'py, PyAny>,
) -> Result<(Bound<'py, PyDict>, Vec<String>)> {
    let py = rows.py();
    let key = intern!(py, "input_ids");
    let table = Table::read(rows, Naming { fields: options.columns.as_deref(), bare: Some(key) })?;
    let mut ids = table.columns[table.require("input_ids")?].numbers()?;
    let tokens = Tokens::new(&mut ids)?;
    ids.require_flat()?;
    let per_token = |at: usize| {
        let mut cells = table.columns[at].numbers()?;
        tokens.unwrap(&mut cells, true)?;
        tokens.require_aligned(&cells)?;
        cells.require_flat().map(|()| cells)
    };
    let present = |name| table.position(name).filter(|&at| !table.columns[at].is_blank());
    let attention = present(ATTENTION).map(per_token).transpose()?;
    let loss_mask =
        options.loss_mask.as_ref().map(|name| per_token(table.require(name)?)).transpose()?;
    let labels = present("labels").map(|at| table.columns[at].numbers()).transpose()?;
    let joined = Joined::new(&tokens, attention.as_ref())?;

    let dtypes = framework.dtypes();
    let long = Typing::Exactly(dtypes.long);
    let mut ids = joined.join(ids, long)?.write(dtypes)?;
    let labels = match labels {
        Some(labels) if labels.shapes.iter().all(|shape| shape.depth() == 0) => {
            let rows = joined.rows.iter().copied();
            Dense::stacked_rows(labels, Typing::Targets, rows, "")?.write(dtypes)?
        }
        labels => {
            let mut output = if let Some(mut labels) = labels {
                labels.squeeze(|_, shape| shape.depth() == 2)?;
                labels.require_flat()?;
                joined.join_labels(&tokens, labels, long)?.write(dtypes)?
            } else {
                let mut copy = Output::new("labels", dtypes.long, &[1, joined.total()])?;
                copy.values::<u8>().copy_from_slice(ids.values());
                copy
            };
            let mask = loss_mask.map(|mask| joined.join(mask, long)?.write(dtypes)).transpose()?;
            let separator = scalar("separator_id", separator)?;
            with_element!(dtypes.long, T => hide_labels::<T>(&mut output, mask, &joined, separator))?;
            output
        }
    };

    let columns = PyDict::new(py);
    columns.set_item(key, ids.finish(py)?)?;
    columns.set_item(intern!(py, "labels"), labels.finish(py)?)?;
    add_boundaries(&columns, &joined, &options, dtypes)?;
    for column in table.columns.iter().filter(|column| options.keep_strings && column.is_text()) {
        let (all, kept) = (column.to_list()?, PyList::empty(py));
        joined.rows.iter().try_for_each(|&row| kept.append(all.get_item(row)?))?;
        columns.set_item(&column.key, kept)?;
    }
    Ok((columns, table.columns.into_iter().map(|column| column.name).collect()))
}

fn hide_labels<T: Element>(
    labels: &mut Output,
    mask: Option<Output>,
    joined: &Joined,
    separator: Scalar,
) -> Result<()> {
    let fit = |value| {
        T::from_scalar(value)
            .ok_or_else(|| Error::Batch(format!("separator_id {value} does not fit {}", T::DTYPE)))
    };
    if let Some(mut mask) = mask {
        hide::<T, T>(labels.values(), mask.values(), fit(Scalar::Int(-100))?);
    }
    hide_first_tokens(labels.values(), &joined.offsets, fit(separator)?);
    Ok(())
}

/// Adds the columns that tell a model where one row ends and the next begins.
fn add_boundaries(
    columns: &Bound<'_, PyDict>,
    joined: &Joined,
    options: &Options<'_>,
    dtypes: Dtypes,
) -> Result<()> {
    let py = columns.py();
    let (offsets, dims) = (&joined.offsets, [1, joined.total()]);
    if options.return_position_ids {
        let first = options.position_ids_start;
        let end = i64::try_from(joined.longest()).ok().and_then(|n| first.checked_add(n));
        if !end.is_some_and(|end| [first, end].iter().all(|&n| dtypes.long.holds(Scalar::Int(n)))) {
            let problem = format!("positions from {first} do not fit {}", dtypes.long);
            return Err(Error::column("position_ids", problem).into());
        }
        let mut output = Output::new("position_ids", dtypes.long, &dims)?;
        with_element!(dtypes.long, T => positions::<T>(output.values(), offsets, first));
        columns.set_item(intern!(py, "position_ids"), output.finish(py)?)?;
    }
    if options.return_seq_idx {
        let mut output = Output::new("seq_idx", DType::I32, &dims)?;
        row_numbers(output.values(), offsets);
        columns.set_item(intern!(py, "seq_idx"), output.finish(py)?)?;
    }
    if options.return_flash_attn_kwargs {
        for key in [intern!(py, "cu_seq_lens_q"), intern!(py, "cu_seq_lens_k")] {
            let mut output = Output::new("cu_seq_lens", DType::I32, &[offsets.len()])?;
            for (slot, &offset) in output.values().iter_mut().zip(offsets) {
                // The total is within the limit on a column, which is int32's.
                *slot = i32::try_from(offset).unwrap_or(i32::MAX);
            }
            columns.set_item(key, output.finish(py)?)?;
        }
        for key in [intern!(py, "max_length_q"), intern!(py, "max_length_k")] {
            columns.set_item(key, joined.longest())?;
        }
    }
    Ok(())
}
