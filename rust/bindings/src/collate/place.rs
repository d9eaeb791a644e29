//! Places every column of a batch: padded, or joined on lines.

use fastcollate_core::boundaries::hide_next_documents;
use fastcollate_core::columns::{
    ATTENTION, IGNORE, POSITIONS, Role, SEQ_LENGTHS, SHIFT_LABELS, role,
};
use fastcollate_core::element::{Element, Scalar};
use fastcollate_core::error::try_zeros;
use fastcollate_core::placement::Placement;
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;

use super::arrangement::{Arrangement, MarkColumns, is_numbered};
use super::job::{Entry, Job};
use super::labels::Inputs;
use super::options::{Labels, PadOptions, Task};
use super::placed::Placed;
use super::prepadded::Written;
use super::rules::{Planned, Rules};
use super::token_lengths::TokenLengths;
use super::{attention, dropped, fast_path, media};
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Column, Content, Table};
use crate::output::Output;

#[pyfunction]
pub fn place<'py>(
    rows: &Bound<'py, PyAny>,
    options: PadOptions<'py>,
    framework: Framework,
    task: Task,
) -> Result<Placed> {
    let mut table = Table::read(rows, options.naming())?;
    let job = Job::new(&table, &options, &task, framework);
    if let Some(placed) = fast_path::place(&table, &job)? {
        return Ok(placed);
    }
    let at = table.require(options.ids.to_str()?)?;
    if options.has_media && job.concatenates {
        media::complete_types(&mut table, at)?;
    }
    let mut ids = table.columns[at].numbers()?;
    let (entries, ids_index) = job.entries(&table, Some(at))?;
    let tokens = job.tokens(&mut ids)?;
    let is_dropped = |column: &&Column<'py>| {
        !job.keeps(column) && column.name != ids.name && dropped::matters(column, &tokens)
    };
    let dropped = table.columns.iter().filter(|_| task.reports_dropped).filter(is_dropped);
    let dropped = dropped.map(|column| column.name.clone()).collect();
    let mut placed = job.run(entries, Some((ids_index, ids)), tokens)?;
    placed.notes.dropped = dropped;
    if job.reads_packs() && !placed.has_packs {
        placed.notes.unread_boundaries = dropped::unread_boundaries(&table);
    }
    media::concatenate(&table, &job, &mut placed)?;
    Ok(placed)
}

/// Pads columns without their ids. `lengths` gives each row's number of tokens, if it has any.
#[pyfunction]
pub fn place_without_ids<'py>(
    rows: &Bound<'py, PyAny>,
    options: PadOptions<'py>,
    framework: Framework,
    task: Task,
    lengths: Option<Vec<usize>>,
) -> Result<Placed> {
    let table = Table::read(rows, options.naming())?;
    let tokens = match lengths.filter(|lengths| lengths.len() == table.rows) {
        Some(lengths) => TokenLengths::of_lengths(Some(options.ids.to_string()), lengths)?,
        None => TokenLengths::of_lengths(None, try_zeros(table.rows)?)?,
    };
    let job = Job::new(&table, &options, &task, framework);
    let mut placed = job.run(job.entries(&table, None)?.0, None, tokens)?;
    media::concatenate(&table, &job, &mut placed)?;
    Ok(placed)
}

/// Takes a column of numbers out of its entry, and says which entry that is.
fn take<'py>(entries: &mut [Entry<'py>], name: &str) -> Option<(usize, Cells<'py>)> {
    let is_wanted =
        |content: &mut Content<'_>| matches!(content, Content::Numbers(c) if c.name == name);
    entries.iter_mut().enumerate().find_map(|(at, entry)| {
        match entry.content.take_if(is_wanted)? {
            Content::Numbers(cells) => Some((at, cells)),
            Content::Objects(_) => None,
        }
    })
}

impl<'py> Job<'_, 'py> {
    /// Plans every column, so that all limits are checked, and only then writes them.
    pub fn run(
        &self,
        mut entries: Vec<Entry<'py>>,
        ids: Option<(usize, Cells<'py>)>,
        tokens: TokenLengths,
    ) -> Result<Placed> {
        let joins = self.options.joining.is_some();
        let mut mask = take(&mut entries, ATTENTION);
        let square =
            mask.take_if(|(_, mask)| !joins && tokens.is_flat && attention::is_square(mask));
        let mut mask =
            mask.map(|(at, mask)| Result::Ok((at, tokens.require_aligned(mask)?))).transpose()?;
        let mut marking = |name| self.reads_packs().then(|| take(&mut entries, name)).flatten();
        let (mut lengths, mut positions) = (marking(SEQ_LENGTHS), marking(POSITIONS));
        if let Some((_, lengths)) = &mut lengths {
            lengths.squeeze(|_, shape| shape.depth() == 2)?;
        }
        if joins {
            positions = positions
                .map(|(at, cells)| Result::Ok((at, tokens.per_token(cells)?)))
                .transpose()?;
        } else if let Some((_, positions)) = &mut positions {
            tokens.squeeze_batch_axis(positions, true)?;
        }
        // `position_ids` with several axes, as for M-RoPE, are not used to find the documents.
        let are_marks =
            |cells: &&Cells<'_>| tokens.is_aligned(cells) && cells.require_flat().is_ok();
        let marks = MarkColumns {
            attention: cells_of(mask.as_ref()),
            lengths: cells_of(lengths.as_ref()),
            positions: cells_of(positions.as_ref()).filter(are_marks),
            has_numbered_mask: self.task.has_objective
                && !joins
                && cells_of(mask.as_ref()).is_some_and(is_numbered),
            has_square_mask: square.is_some() && self.task.keeps(ATTENTION),
        };
        let inputs = Inputs { ids: cells_of(ids.as_ref()), attention: marks.attention };
        let arrangement = Arrangement::new(self.options, inputs.ids, tokens, &marks)?;
        if joins
            && self.task.widens_ids
            && arrangement.placement.pieces().iter().all(|piece| piece.take.is_empty())
        {
            return Err(Error::column(
                arrangement.tokens.name(),
                "every row of the batch is empty",
            )
            .into());
        }
        let is_mask_replaced = marks.has_numbered_mask && arrangement.has_packs;
        let mut placed = Placed::of(self.py(), arrangement.placement.clone());
        (placed.rows_have_mask, placed.has_packs) = (mask.is_some(), arrangement.has_packs);
        placed.mask_hides_only_padding = mask.is_none() && square.is_none();
        placed.shares_lines = joins || arrangement.has_packs && marks.has_square_mask;

        let mut rules = Rules::new(self, &arrangement, inputs.ids);
        let (keys, mut plans) = self.plan(&mut rules, entries, inputs, &mut placed.ragged)?;
        let mut to_check =
            ColumnsToCheck { ids: ids.as_ref().map(|(at, _)| *at), attention: None, square: None };
        if let Some((at, ids)) = ids {
            plans[at] = Some(Planned::Dense(rules.ids(ids)?));
        }
        // `seq_lengths` is dropped, and so are `position_ids` when joining: the packed layout adds
        // new boundaries.
        if let Some((at, _)) = lengths {
            plans[at] = None;
        }
        if let Some((at, positions)) = positions {
            plans[at] = (!joins && self.task.keeps(POSITIONS))
                .then(|| rules.column(positions))
                .transpose()?;
        }
        if let Some((at, _)) = mask.take_if(|_| is_mask_replaced) {
            // Each document has a line to itself now, and models take a mask of 0 and 1.
            let flags = attention::of_padding(&arrangement.placement, None, self.dtypes.int)?;
            plans[at] = Some(Planned::Ready(flags.finish(self.py())?));
        }
        if let Some((at, mask)) = mask {
            (plans[at], to_check.attention) =
                ((!joins).then(|| rules.column(mask)).transpose()?, Some(at));
        }
        let mut moved = None;
        if let Some((at, mask)) = square {
            // As in transformers, a square mask that was given as arrays becomes the last column.
            (moved, to_check.square) = (mask.is_array(0).then_some(at), Some(at));
            let plan =
                || attention::stack_square(mask, arrangement.placement.width()).map(Planned::Dense);
            plans[at] = self.task.keeps(ATTENTION).then(plan).transpose()?;
        }
        placed.notes = rules.notes;
        self.write(&keys, plans, &to_check, &mut placed)?;
        let columns = placed.columns.bind(self.py());
        if let Some(key) = moved.map(|at| &keys[at])
            && let Some(mask) = columns.get_item(key)?
        {
            columns.del_item(key)?;
            columns.set_item(key, mask)?;
        }
        self.add_mask(columns, &arrangement.placement)?;
        Ok(placed)
    }

    /// Plans the entries' columns. The labels come first, since a decoder's columns follow them.
    fn plan(
        &self,
        rules: &mut Rules<'_, 'py>,
        mut entries: Vec<Entry<'py>>,
        inputs: Inputs<'_, 'py>,
        ragged: &mut Vec<String>,
    ) -> Result<(Vec<Bound<'py, PyAny>>, Plans<'py>)> {
        for entry in entries.iter().filter(|_| self.task.has_objective) {
            if let Some(Content::Numbers(cells)) = &entry.content
                && cells.is_ragged()
            {
                ragged.push(cells.name.clone());
            }
        }
        let mut labels = None;
        if let Some((at, cells)) = take(&mut entries, self.labels) {
            let is_any = self.task.labels == Labels::Any;
            labels = Some((
                at,
                if is_any { rules.any_labels(cells, inputs) } else { rules.labels(cells, inputs) }?,
            ));
        }
        let dense_labels = match &labels {
            Some((_, Planned::Dense(dense))) => Some(dense),
            _ => None,
        };
        let (mut keys, mut plans) =
            (Vec::with_capacity(entries.len()), Vec::with_capacity(entries.len()));
        for Entry { key, content } in entries {
            keys.push(key);
            plans.push(Some(match content {
                None => Planned::Ready(self.py().None().into_bound(self.py())),
                Some(Content::Objects(list)) => rules.objects(list)?,
                Some(Content::Numbers(cells)) => match role(&cells.name) {
                    Some(Role::Labels) => rules.any_labels(cells, inputs)?,
                    Some(Role::Decoder) => rules.decoder_column(cells, dense_labels)?,
                    _ => rules.column(cells)?,
                },
            }));
        }
        if let Some((at, plan)) = labels {
            plans[at] = Some(plan);
        }
        for plan in plans.iter().filter(|_| self.options.cut.is_some()) {
            if let Some(Planned::Dense(dense)) = plan {
                rules.count_unlabelled(dense)?;
            }
        }
        Ok((keys, plans))
    }

    fn write(
        &self,
        keys: &[Bound<'py, PyAny>],
        mut plans: Plans<'py>,
        to_check: &ColumnsToCheck,
        placed: &mut Placed,
    ) -> Result<()> {
        let mut outputs: Vec<Option<Output>> = Vec::with_capacity(plans.len());
        let (mut labels, mut shifted) = (None, None);
        for (at, plan) in plans.iter_mut().enumerate() {
            let Some(Planned::Dense(dense)) = plan else {
                outputs.push(None);
                continue;
            };
            if let Some(size) = self.choices {
                dense.group_rows(size);
            }
            if dense.cells.name == self.labels {
                labels = Some((at, dense.placement.clone()));
            }
            if dense.cells.name == SHIFT_LABELS && placed.has_packs {
                shifted = Some(at);
            }
            outputs.push(Some(dense.write(self.dtypes)?));
        }
        if let Some(placement) = &placed.placement {
            if let Some((shifted, ids)) = shifted.zip(to_check.ids)
                && let Ok([Some(shifted), Some(ids)]) = outputs.get_disjoint_mut([shifted, ids])
            {
                keep_within_documents(shifted, ids, placement);
            }
            let output = |at: Option<usize>| outputs[at?].as_ref();
            let labels =
                labels.as_ref().and_then(|(at, places)| Some((output(Some(*at))?, &**places)));
            let written = Written {
                placement,
                ids: output(to_check.ids),
                attention: output(to_check.attention),
                labels,
            };
            written.inspect(self.options.pad_token_id(), self.task, &mut placed.notes);
            if let Some(mask) = output(to_check.square) {
                placed.notes.attended = None;
                attention::check_square(mask, placement)?;
            }
        }
        let columns = placed.columns.bind(self.py());
        for ((key, plan), output) in keys.iter().zip(plans).zip(outputs) {
            match (plan, output) {
                (_, Some(output)) => columns.set_item(key, output.finish(self.py())?)?,
                (Some(Planned::Ready(value)), _) => columns.set_item(key, value)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// Hides the `shift_labels` at which a document would predict the next one's first token.
fn keep_within_documents(shifted: &mut Output, ids: &Output, placement: &Placement) {
    if shifted.size() != ids.size() {
        return;
    }
    with_element!(shifted.dtype(), T => if let Some(ignore) = T::from_scalar(Scalar::Int(IGNORE)) {
        let is_id_at = |label: T, at| i64::from_scalar(label.to_scalar()) == ids.integer(at);
        hide_next_documents(placement, shifted.values(), ignore, is_id_at);
    });
}

/// A plan for each entry. `None` leaves the column out.
type Plans<'py> = Vec<Option<Planned<'py>>>;

/// The indices of the columns that are checked after writing.
struct ColumnsToCheck {
    ids: Option<usize>,
    attention: Option<usize>,
    square: Option<usize>,
}

fn cells_of<'a, 'py>(taken: Option<&'a (usize, Cells<'py>)>) -> Option<&'a Cells<'py>> {
    taken.map(|(_, cells)| cells)
}
