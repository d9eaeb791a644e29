//! A batch whose rows are in place, with what an objective and the warnings need to know of it.

use std::sync::Arc;

use fastcollate_core::placement::Placement;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// What collation noticed, for Python to warn about. `_native.pyi` says what each field means.
#[pyclass(frozen, get_all, module = "fastcollate._native")]
#[derive(Clone, Default, PartialEq)]
pub struct Notes {
    pub ambiguous: Vec<String>,
    pub padded_with_zero: Vec<String>,
    pub unread_boundaries: Option<String>,
    pub dropped: Vec<String>,
    pub attended: Option<(usize, bool)>,
    pub learnt: Option<(usize, bool)>,
    pub came_padded: bool,
    pub unlabelled_rows: usize,
    pub has_token_labels: bool,
}

#[pyclass(frozen, module = "fastcollate._native")]
#[allow(clippy::struct_excessive_bools)]
pub struct Placed {
    /// NumPy arrays, and lists for the columns that are not numbers.
    #[pyo3(get)]
    pub columns: Py<PyDict>,
    /// `None` if the batch was padded elsewhere.
    pub placement: Option<Arc<Placement>>,
    pub notes: Notes,
    #[pyo3(get)]
    pub rows_have_mask: bool,
    /// Whether the attention mask hides nothing but the padding that `placement` has, so that an
    /// objective need not read it.
    pub mask_hides_only_padding: bool,
    #[pyo3(get)]
    pub has_packs: bool,
    #[pyo3(get)]
    pub shares_lines: bool,
    #[pyo3(get)]
    pub took_fast_path: bool,
    #[pyo3(get)]
    pub ragged: Vec<String>,
    #[pyo3(get)]
    pub entries: Vec<(String, Vec<usize>)>,
}

impl Placed {
    /// A batch with this placement, and no columns yet.
    pub fn of(py: Python<'_>, placement: Arc<Placement>) -> Self {
        Self { placement: Some(placement), ..Self::new(PyDict::new(py).unbind()) }
    }
}

#[pymethods]
impl Placed {
    #[new]
    pub fn new(columns: Py<PyDict>) -> Self {
        Self {
            columns,
            placement: None,
            notes: Notes::default(),
            rows_have_mask: false,
            mask_hides_only_padding: false,
            has_packs: false,
            shares_lines: false,
            took_fast_path: false,
            ragged: Vec::new(),
            entries: Vec::new(),
        }
    }

    /// The same rows in the same places, with other columns.
    pub fn with_columns(&self, columns: Py<PyDict>) -> Self {
        let (placement, notes) = (self.placement.clone(), self.notes.clone());
        let (ragged, entries) = (self.ragged.clone(), self.entries.clone());
        Self { columns, placement, notes, ragged, entries, mask_hides_only_padding: false, ..*self }
    }

    #[getter]
    fn width(&self) -> Option<usize> {
        self.placement.as_ref().map(|placement| placement.width())
    }

    /// The length of the longest document.
    #[getter]
    fn longest(&self) -> Option<usize> {
        self.placement.as_ref()?.documents().map(|document| document.place.len()).max()
    }

    /// The row that each document comes from. An empty row counts as one document.
    #[getter]
    fn document_rows(&self) -> crate::error::Result<Vec<usize>> {
        let mut rows = Vec::new();
        for document in self.placement.iter().flat_map(|placement| placement.documents()) {
            fastcollate_core::error::try_push(&mut rows, document.row)?;
        }
        Ok(rows)
    }

    #[getter]
    fn has_padding(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.short_line().is_some())
    }

    #[getter(notes)]
    fn notes_if_any(&self) -> Option<Notes> {
        (self.notes != Notes::default()).then(|| self.notes.clone())
    }
}
