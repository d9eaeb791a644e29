//! Joins rows end to end, for attention that needs no padding.

use std::rc::Rc;

use fastcollate_core::element::Scalar;
use fastcollate_core::error::try_vec;
use fastcollate_core::mask::causal::hide;
use fastcollate_core::typing::Typing;
use fastcollate_core::with_element;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::documents::{Documents, optional, per_token, sequences};
use super::joined::{Extent, IGNORE, Joined, Sharing, fit};
use super::rules::ATTENTION;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Naming, Table};
use crate::input::value::scalar;
use crate::output::{Dense, Output, Segment};

from_attributes! {
    /// The collator's own fields.
    #[allow(clippy::struct_excessive_bools)]
    pub struct Options<'py> {
        return_position_ids: bool,
        return_seq_idx: bool,
        return_segment_ids: bool,
        return_flash_attn_kwargs: bool,
        position_ids_start: i64,
        separator_id: Bound<'py, PyAny>,
        pad_token_id: Option<Bound<'py, PyAny>>,
        keep_strings: bool,
        loss_mask: Option<String>,
    }
}

/// Returns the batch's columns, and the names of the rows' columns.
///
/// `is_causal` is `None` for no block mask.
#[pyfunction]
pub fn flatten<'py>(
    rows: &Bound<'py, PyAny>,
    options: Options<'py>,
    fields: Option<Vec<Bound<'py, PyAny>>>,
    framework: Framework,
    capacity: Option<usize>,
    is_causal: Option<bool>,
) -> Result<(Bound<'py, PyDict>, Vec<String>)> {
    let py = rows.py();
    let key = intern!(py, "input_ids");
    let table = Table::read(rows, Naming { fields: fields.as_deref(), bare: Some(key) })?;
    let (ids, tokens) = sequences(&table, "input_ids")?;
    let read_mask = |name| per_token(&tokens, table.columns[table.require(name)?].numbers()?);
    let loss_mask = options.loss_mask.as_deref().map(read_mask).transpose()?;
    let labels = optional(&table, "labels")?;
    let documents = Documents::find(&table, tokens)?;
    let are_packs = documents.has_lengths || documents.has_positions;
    let (sharing, extent) = match capacity {
        None => (Sharing::All, Extent::Multiple(1)),
        // Two short packs might fit one line, and the shape would then change from batch to batch.
        Some(capacity) if are_packs => (Sharing::None, Extent::Capacity(capacity)),
        Some(capacity) => (Sharing::Fitting, Extent::Capacity(capacity)),
    };
    let joined = Joined::new(documents, sharing, extent, framework.dtypes())?;
    if is_causal.is_some() {
        joined.block_mask_shape()?;
    }

    let pad = options.pad_token_id.as_ref().map(|pad| scalar("pad_token_id", pad)).transpose()?;
    let mut ids = joined.join(ids, pad)?;
    let labels = match labels {
        Some(labels) if labels.shapes.iter().all(|shape| shape.depth() == 0) => {
            labels_of_rows(&joined, labels)?
        }
        Some(labels) if are_packs && are_per_document(&joined, &labels) => {
            labels_of_documents(&joined, labels)?
        }
        labels => {
            let mut labels = joined.labels(labels, &mut ids)?;
            if let Some(mask) = loss_mask {
                let mut mask = joined.join(mask, Some(Scalar::Int(0)))?;
                with_element!(joined.dtypes.long, T => {
                    hide::<T, T>(labels.values(), mask.values(), fit("the label", IGNORE)?);
                });
            }
            joined.separate(&mut labels, scalar("separator_id", &options.separator_id)?)?;
            labels
        }
    };

    let columns = PyDict::new(py);
    columns.set_item(key, ids.finish(py)?)?;
    columns.set_item(intern!(py, "labels"), labels.finish(py)?)?;
    add_boundaries(&columns, &joined, &options, is_causal)?;
    for column in table.columns.iter().filter(|column| options.keep_strings && column.is_text()) {
        let (all, kept) = (column.to_list()?, PyList::empty(py));
        filled_rows(&joined).try_for_each(|row| kept.append(all.get_item(row)?))?;
        columns.set_item(&column.key, kept)?;
    }
    Ok((columns, table.columns.into_iter().map(|column| column.name).collect()))
}

/// The rows that have a token.
fn filled_rows(joined: &Joined) -> impl Iterator<Item = usize> {
    (0..joined.counts.len()).filter(|&row| joined.counts[row] > 0)
}

fn labels_of_rows(joined: &Joined, labels: Cells<'_>) -> Result<Output> {
    let mut rows = try_vec(joined.counts.len())?;
    rows.extend(filled_rows(joined));
    Dense::stacked_rows(labels, Typing::Targets, rows.into_iter(), "")?.write(joined.dtypes)
}

/// Packing turns a column of class labels into a list in each pack.
fn are_per_document(joined: &Joined, labels: &Cells<'_>) -> bool {
    // If every document is one token, the labels may as well be the tokens'.
    let starts = joined.counts.iter().sum::<usize>();
    labels.shapes.iter().zip(&joined.counts).all(|(shape, &count)| shape.dims().eq([count]))
        && starts < joined.ends.iter().sum()
}

fn labels_of_documents(joined: &Joined, labels: Cells<'_>) -> Result<Output> {
    let (mut segments, mut at) = (try_vec(joined.counts.len())?, 0);
    for (row, &count) in joined.counts.iter().enumerate() {
        segments.push(Segment { row, take: 0..count, at });
        at += count;
    }
    Dense::new(labels, Typing::Targets, Rc::new(segments), &[at], None)?.write(joined.dtypes)
}

fn add_boundaries(
    columns: &Bound<'_, PyDict>,
    joined: &Joined,
    options: &Options<'_>,
    is_causal: Option<bool>,
) -> Result<()> {
    let py = columns.py();
    if options.return_position_ids {
        let mut positions = joined.position_ids(options.position_ids_start)?;
        // A count through the padding could pass the end of the model's table of positions.
        joined.set_padding(&mut positions, Scalar::Int(options.position_ids_start))?;
        columns.set_item(intern!(py, "position_ids"), positions.finish(py)?)?;
    }
    if options.return_seq_idx {
        columns.set_item(intern!(py, "seq_idx"), joined.seq_idx()?.finish(py)?)?;
    }
    if options.return_flash_attn_kwargs {
        joined.add_flash_arguments(columns, 1)?;
    }
    if options.return_segment_ids {
        columns.set_item(intern!(py, "segment_ids"), joined.segment_ids()?.finish(py)?)?;
    }
    if let Some(is_causal) = is_causal {
        columns.set_item(intern!(py, ATTENTION), joined.block_mask(is_causal)?.finish(py)?)?;
    }
    Ok(())
}
