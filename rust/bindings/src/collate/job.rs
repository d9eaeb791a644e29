//! One call's settings, and which columns it reads.

use fastcollate_core::columns::{
    ATTENTION, LABELS, MEDIA_TYPES, POSITIONS, SEQ_LENGTHS, TOKEN_TYPES,
};
use fastcollate_core::placement::Placement;
use fastcollate_core::typing::Dtypes;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::attention;
use super::options::{Labels, PadOptions, Task};
use super::token_lengths::TokenLengths;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Column, Content, Table};

/// A column after its cells' shapes were read.
pub struct Entry<'py> {
    pub key: Bound<'py, PyAny>,
    /// `None` keeps the column's position in the batch, for a value that is written later.
    pub content: Option<Content<'py>>,
}

/// One call's settings.
pub struct Job<'a, 'py> {
    pub options: &'a PadOptions<'py>,
    pub task: &'a Task,
    pub framework: Framework,
    pub dtypes: Dtypes,
    /// The name of the labels that the task is about.
    pub labels: &'static str,
    pub is_bare: bool,
    /// Whether the batch has a column to concatenate.
    pub concatenates: bool,
    /// How many of the rows being placed make one row of the batch, for multiple choice.
    pub choices: Option<usize>,
}

impl<'a, 'py> Job<'a, 'py> {
    pub fn new(
        table: &Table<'py>,
        options: &'a PadOptions<'py>,
        task: &'a Task,
        framework: Framework,
    ) -> Self {
        let may_be_singular = !task.has_objective && task.only.is_none();
        let is_singular = may_be_singular && table.get("label").is_some();
        let (labels, mut dtypes) = (if is_singular { "label" } else { LABELS }, framework.dtypes());
        // transformers 4.57 gives TensorFlow int64 in every column of a tagged batch.
        let is_tagged = task.labels == Labels::PerToken && !task.has_objective;
        if is_tagged && table.get(labels).is_some() || options.joining.is_some() && task.widens_ids
        {
            dtypes.int = dtypes.long;
        }
        let concatenates = table.columns.iter().any(|column| options.concatenates(&column.name));
        let is_bare = table.is_bare;
        Self { options, task, framework, dtypes, labels, is_bare, concatenates, choices: None }
    }

    pub fn py(&self) -> Python<'py> {
        self.options.ids.py()
    }

    /// Whether the task reads or returns a column.
    pub fn keeps(&self, column: &Column<'py>) -> bool {
        matches!(&*column.name, ATTENTION | SEQ_LENGTHS | POSITIONS)
            || self.task.keeps(&column.name)
            || self.concatenates && self.goes_with_media(column)
            || self.task.keeps_strings && column.is_text()
    }

    /// Whether a column is concatenated, or holds the token types by which a model finds its
    /// images.
    fn goes_with_media(&self, column: &Column<'py>) -> bool {
        let are_types = matches!(&*column.name, TOKEN_TYPES | MEDIA_TYPES) && !column.is_blank();
        self.options.concatenates(&column.name) || self.options.has_media && are_types
    }

    /// Whether rows that have no attention mask get one. Bare rows, which are just lists of ids,
    /// get none under an objective, as in transformers.
    fn adds_mask(&self) -> bool {
        let is_bare = self.is_bare && self.task.has_objective;
        self.options.adds_mask && self.options.joining.is_none() && !is_bare
    }

    pub fn tokens(&self, ids: &mut Cells<'py>) -> Result<TokenLengths> {
        let tokens = TokenLengths::new(ids, 1 + usize::from(self.options.has_features))?;
        if self.is_bare || self.task.has_objective || self.options.joining.is_some() {
            ids.require_flat()?;
        }
        Ok(tokens)
    }

    /// Whether the columns that mark the documents of a pack are interpreted, or just passed on.
    pub fn reads_packs(&self) -> bool {
        self.task.has_objective || self.options.joining.is_some()
    }

    /// Returns the columns that the task keeps, and the index of the one left empty for the `ids`.
    pub fn entries(
        &self,
        table: &Table<'py>,
        ids: Option<usize>,
    ) -> Result<(Vec<Entry<'py>>, usize)> {
        let (mut entries, mut ids_entry) = (Vec::with_capacity(table.columns.len()), 0);
        let joins = self.options.joining.is_some();
        for (at, column) in table.columns.iter().enumerate() {
            let is_mark = matches!(&*column.name, ATTENTION | SEQ_LENGTHS | POSITIONS);
            let content = match self.task.labels {
                _ if Some(at) == ids => {
                    ids_entry = entries.len();
                    None
                }
                _ if !self.keeps(column) => continue,
                _ if self.concatenates && self.options.concatenates(&column.name) => None,
                _ if is_mark
                    && column.is_blank()
                    && (joins || self.reads_packs() && column.name != ATTENTION) =>
                {
                    continue;
                }
                _ if is_mark && joins || column.name == SEQ_LENGTHS && self.reads_packs() => {
                    Some(Content::Numbers(column.numbers()?))
                }
                _ if column.name != self.labels => Some(column.content()?),
                Labels::Any => Some(column.content()?),
                Labels::Replaced => None,
                _ if column.is_blank() => None,
                Labels::Compared => Some(column.content()?),
                _ => Some(Content::Numbers(column.numbers()?)),
            };
            entries.push(Entry { key: column.key.clone(), content });
        }
        Ok((entries, ids_entry))
    }

    pub fn add_mask(&self, columns: &Bound<'py, PyDict>, placement: &Placement) -> Result<()> {
        let key = intern!(self.py(), ATTENTION);
        if self.adds_mask() && !columns.contains(key)? {
            let mask = attention::of_padding(placement, self.choices, self.dtypes.int)?;
            columns.set_item(key, mask.finish(self.py())?)?;
        }
        Ok(())
    }
}
