//! The fast path for the commonest batch: a tokenizer's integers, and perhaps labels.
//!
//! Planning takes longer than copying when rows are short. Here the ids alone give the placement,
//! and every other cell is checked as it is copied. The result is exactly the general path's. The
//! fast path raises no errors about rows: it falls back to the general path.

use std::sync::Arc;

use fastcollate_core::columns::{self, ATTENTION, Role, TOKEN_TYPES};
use fastcollate_core::documents::numbers_documents;
use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::error::try_collect;
use fastcollate_core::placement::{Lines, Piece, Placement, Side};
use fastcollate_core::width::Width;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::arrangement::joined;
use super::attention;
use super::job::Job;
use super::options::Labels;
use super::placed::Placed;
use super::prepadded::Written;
use crate::error::Result;
use crate::input::container::Container;
use crate::input::table::{Column, Table};
use crate::output::Output;

/// Columns with more elements take the general path. Planning then costs next to nothing, and finds
/// a bad row before any memory is allocated.
const MAX_ELEMENTS: usize = 1 << 22;

pub fn place<'py>(table: &Table<'py>, job: &Job<'_, 'py>) -> Result<Option<Placed>> {
    let (options, py) = (job.options, job.py());
    let is_plain =
        options.pad_values.is_none() && options.loss_mask.is_none() && options.unpadding.is_none();
    let is_masked = options.joining.is_some_and(|joining| joining.has_block_mask);
    let written = match job.dtypes.int {
        _ if !is_plain
            || is_masked
            || job.concatenates
            || options.has_features
            || table.is_bare =>
        {
            None
        }
        // Only TensorFlow has two types of integer.
        int if int != job.dtypes.long
            && (job.task.widens_ids
                || job.task.labels != Labels::Any && table.get(job.labels).is_some()) =>
        {
            None
        }
        DType::I64 => write::<i64>(table, job),
        _ => write::<i32>(table, job),
    };
    let Some((mut placed, outputs)) = written else { return Ok(None) };
    let columns = placed.columns.bind(py);
    for (column, output) in outputs {
        columns.set_item(&column.key, output.map(|output| output.finish(py)).transpose()?)?;
    }
    placed.placement.iter().try_for_each(|placement| job.add_mask(columns, placement))?;
    placed.rows_have_mask = table.get(ATTENTION).is_some();
    placed.mask_hides_only_padding |= !placed.rows_have_mask;
    (placed.shares_lines, placed.took_fast_path) = (options.joining.is_some(), true);
    Ok(Some(placed))
}

/// What becomes of a column.
enum Plan<T> {
    PadWithIds(T),
    PadSeparately(T),
    /// Labels that are one number for each row.
    Classes,
    /// An attention mask that is left out, if it hides no token.
    AllOnes,
    /// Token types that are left out, which is noted unless all are 0.
    DroppedTypes,
    Dropped,
    /// Labels that an objective will make. The key keeps its place in the batch.
    Replaced,
}

/// Decides from row 0 what becomes of a column; `None` means the general path.
///
/// Row 0 rules out nearly every batch that is not for the fast path, before any work is done.
fn plan<T: Element>(
    column: &Column<'_>,
    job: &Job<'_, '_>,
    container: Container<'_>,
    length: usize,
) -> Option<Plan<T>> {
    let (options, task, name) = (job.options, job.task, column.name.as_str());
    let cell = &column.cells().filter(|_| column.key.is_instance_of::<PyString>())?[0];
    let with_ids = |pad: Scalar| {
        Some(Plan::PadWithIds(
            T::from_scalar(pad).filter(|_| container.length(cell) == Some(length))?,
        ))
    };
    if options.ids == name {
        return with_ids(options.filler().ok()??);
    }
    let known = columns::find(name)?;
    let is_labels = name == job.labels && task.labels != Labels::Any;
    match known.role {
        _ if name == ATTENTION && options.joining.is_some() => Some(Plan::AllOnes),
        _ if name == TOKEN_TYPES && task.reports_dropped && !task.keeps(name) => {
            Some(Plan::DroppedTypes)
        }
        Role::Tokenizer if name != ATTENTION && !task.keeps(name) => Some(Plan::Dropped),
        Role::Labels if is_labels && task.keeps(name) => match task.labels {
            Labels::Replaced => Some(Plan::Replaced),
            Labels::Compared => None,
            Labels::Sequence | Labels::Decoded if options.joining.is_none() => {
                T::from_scalar(task.label_pad).map(Plan::PadSeparately)
            }
            _ => with_ids(task.label_pad),
        },
        Role::Labels if task.labels != Labels::Any || task.has_objective => None,
        Role::Labels if container.number::<T>(cell).is_some() => Some(Plan::Classes),
        Role::Tokenizer | Role::Labels => with_ids(options.pad(known.pad).ok()??),
        _ => None,
    }
}

fn classes<T: Element>(
    name: &str,
    cells: &[Bound<'_, PyAny>],
    container: Container<'_>,
) -> Option<Output> {
    let mut output = Output::new(name, T::DTYPE, &[cells.len()]).ok()?;
    for (slot, cell) in output.values::<T>().iter_mut().zip(cells) {
        *slot = container.number(cell)?;
    }
    Some(output)
}

type Outputs<'a, 'py> = Vec<(&'a Column<'py>, Option<Output>)>;

fn write<'a, 'py, T: Element + Into<i64>>(
    table: &'a Table<'py>,
    job: &Job<'_, 'py>,
) -> Option<(Placed, Outputs<'a, 'py>)> {
    let (options, task) = (job.options, job.task);
    let name = options.ids.to_str().ok()?;
    let ids = table.get(name)?.cells()?;
    // Every column must use the same kind of container: beside lists of ids, an array may keep its
    // dtype, which the general path handles.
    let container = Container::of(&ids[0])?;
    let length = container.length(&ids[0])?;
    let plans = table.columns.iter().map(|column| plan::<T>(column, job, container, length));
    let plans = plans.collect::<Option<Vec<_>>>()?;

    let place = |cells: &[Bound<'_, PyAny>], (sharing, width, side): (Lines, &Width, Side)| {
        let whole = |(row, cell)| Piece::new(row, 0..container.length(cell).unwrap_or(0));
        let pieces = try_collect(cells.iter().enumerate().map(whole)).ok()?;
        let longest = options.cut.map_or(MAX_ELEMENTS, |cut| cut.limit);
        pieces.iter().all(|piece| (1..=longest).contains(&piece.take.end)).then_some(())?;
        let placement = Placement::new("", pieces, sharing, width, side).ok()?;
        (placement.dims().iter().product::<usize>() <= MAX_ELEMENTS).then(|| Arc::new(placement))
    };
    let placement = match options.joining.map(|joining| joined(joining, options, false)) {
        Some((sharing, width, side)) => place(ids, (sharing, &width, side)),
        None => place(ids, (Lines::PerDocument, &options.width, options.side)),
    }?;
    let lengths = |placement: &Placement| {
        placement.pieces().iter().map(|piece| piece.take.end).collect::<Vec<_>>()
    };
    let copy = |cells, placement: &Placement, pad: T| {
        let mut output = Output::new(name, T::DTYPE, &placement.dims()).ok()?;
        container.place(cells, placement, pad, output.values()).map(|()| output)
    };

    let mut placed = Placed::of(job.py(), placement.clone());
    let (mut outputs, mut label_places) = (Vec::with_capacity(plans.len()), None);
    for (column, plan) in table.columns.iter().zip(plans) {
        let cells = column.cells()?;
        let output = match plan {
            Plan::PadWithIds(pad) => {
                if task.labels == Labels::Any
                    && !options.has_token_labels
                    && columns::role(&column.name) == Some(Role::Labels)
                {
                    placed.notes.has_token_labels =
                        placement.pieces().iter().any(|piece| piece.take.end != length);
                    // If all rows have one length, the labels may be classes. Only their values can
                    // tell.
                    (placed.notes.has_token_labels || placement.width() == length).then_some(())?;
                }
                if column.name == job.labels {
                    label_places = Some(placement.clone());
                }
                // A mask of ones numbers no documents, and an objective need not read it.
                if column.name == ATTENTION
                    && job.reads_packs()
                    && pad == T::zeroed()
                    && container.is_constant(cells, &placement, 1)?
                {
                    placed.mask_hides_only_padding = true;
                    outputs.push((
                        column,
                        Some(attention::of_padding(&placement, None, T::DTYPE).ok()?),
                    ));
                    continue;
                }
                let output = copy(cells, &placement, pad)?;
                let may_mark_documents = column.name == ATTENTION && job.reads_packs();
                if may_mark_documents && numbers_documents(output.written::<T>()) {
                    return None;
                }
                Some(output)
            }
            Plan::PadSeparately(pad) => {
                let (width, side) = options.for_sequences(task.labels);
                let mut own = place(cells, (Lines::PerDocument, &width, side))?;
                if task.labels == Labels::Sequence
                    && options.could_shift_labels()
                    && lengths(&own) == lengths(&placement)
                {
                    own = placement.clone();
                }
                Some(copy(cells, label_places.insert(own), pad)?)
            }
            Plan::Classes => Some(classes::<T>(&column.name, cells, container)?),
            Plan::AllOnes => {
                container.is_constant(cells, &placement, 1)?.then_some(())?;
                continue;
            }
            Plan::DroppedTypes => {
                if !container.is_constant(cells, &placement, 0)? {
                    placed.notes.dropped.push(column.name.clone());
                }
                continue;
            }
            Plan::Dropped => continue,
            Plan::Replaced => None,
        };
        outputs.push((column, output));
    }

    let output = |name: &str| outputs.iter().find(|(column, _)| column.name == name)?.1.as_ref();
    let labels = output(job.labels).zip(label_places.as_deref());
    let written =
        Written { placement: &placement, ids: output(name), attention: output(ATTENTION), labels };
    written.inspect(options.pad_token_id(), task, &mut placed.notes);
    Some((placed, outputs))
}
