//! The batches of trl's supervised fine-tuning: padded, packed or padding-free.

use fastcollate_core::Error;
use fastcollate_core::element::Scalar;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::documents::{Documents, optional, sequences};
use super::joined::{Extent, IGNORE, Joined, Sharing};
use super::rules::ATTENTION;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::table::{Naming, Table};
use crate::input::value::scalar;

/// trl rounds the count of flash attention's offsets up, so that a compiled model sees few shapes.
const OFFSETS_MULTIPLE: usize = 16;

#[pyfunction]
pub fn pad_sft<'py>(
    rows: &Bound<'py, PyAny>,
    framework: Framework,
    pad_id: Option<&Bound<'py, PyAny>>,
    multiple_of: usize,
    is_padding_free: bool,
    wants_positions: bool,
) -> Result<Bound<'py, PyDict>> {
    let py = rows.py();
    let key = intern!(py, "input_ids");
    let table = Table::read(rows, Naming { fields: None, bare: Some(key) })?;
    let (ids, tokens) = sequences(&table, "input_ids")?;
    let labels = optional(&table, "labels")?;
    if labels.is_none() {
        refuse_masks(&table)?;
    }
    let documents = Documents::find(&table, tokens)?;
    let has_boundaries =
        is_padding_free || documents.has_lengths || documents.counts.iter().any(|&count| count > 1);
    let sharing = if is_padding_free { Sharing::All } else { Sharing::None };
    let joined =
        Joined::new(documents, sharing, Extent::Multiple(multiple_of), framework.dtypes())?;

    let mut ids = joined.join(ids, pad_id.map(|pad| scalar("pad_token_id", pad)).transpose()?)?;
    let mut labels = joined.labels(labels, &mut ids)?;
    if has_boundaries {
        joined.separate(&mut labels, IGNORE)?;
    }
    let columns = PyDict::new(py);
    columns.set_item(key, ids.finish(py)?)?;
    columns.set_item(intern!(py, "labels"), labels.finish(py)?)?;
    if has_boundaries || wants_positions {
        let mut positions = joined.position_ids(0)?;
        if !has_boundaries {
            joined.set_padding(&mut positions, Scalar::Int(0))?;
        }
        columns.set_item(intern!(py, "position_ids"), positions.finish(py)?)?;
    }
    if has_boundaries {
        joined.add_flash_arguments(&columns, OFFSETS_MULTIPLE)?;
        columns.set_item(intern!(py, "seq_idx"), joined.seq_idx()?.finish(py)?)?;
    } else {
        columns.set_item(intern!(py, ATTENTION), joined.padding_mask()?.finish(py)?)?;
    }
    Ok(columns)
}

fn refuse_masks(table: &Table<'_>) -> Result<()> {
    let is_given = |name: &&str| table.get(name).is_some_and(|column| !column.is_blank());
    let Some(name) = ["completion_mask", "assistant_masks"].into_iter().find(is_given) else {
        return Ok(());
    };
    let problem = "the rows have this mask but no 'labels', so the loss would cover the prompt too; \
                   add labels that are -100 where it is 0, or remove it";
    Err(Error::column(name, problem).into())
}
