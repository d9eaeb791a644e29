//! The options that Python passes, as the named tuples of `fastcollate.collators.layout`.

use fastcollate_core::layout::Side;
use fastcollate_core::width::{Padding, Width};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::input::table::Naming;

/// Whether to pad, the fixed width, the buckets and the multiple.
#[derive(FromPyObject)]
pub struct WidthOptions(bool, Option<usize>, Option<Vec<usize>>, usize);

impl From<WidthOptions> for Width {
    fn from(WidthOptions(pads, fixed, buckets, multiple_of): WidthOptions) -> Self {
        let padding = match (pads, fixed, buckets) {
            (false, ..) => Padding::Off,
            (_, Some(width), _) => Padding::To(width),
            (_, _, Some(buckets)) => Padding::Buckets(buckets),
            _ => Padding::Longest,
        };
        Self { padding, multiple_of }
    }
}

pub fn side(is_left: bool) -> Side {
    if is_left { Side::Left } else { Side::Right }
}

/// What a collator takes its labels to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    /// Whatever their shape suggests.
    Any,
    /// One for each token.
    Tagging,
    /// A sequence of their own, padded on the tokenizer's side.
    Sequences,
    /// The same, but padded on the right, since a decoder's inputs are made from them.
    Decoding,
    /// An objective follows, and needs whole ids. Labels are kept for comparison.
    Objective,
    /// An objective follows, and the rows' labels must be one for each token.
    ObjectiveOnLabels,
    /// An objective follows, and replaces the labels unseen.
    Relabelling,
    /// An objective follows, and uses no other column than the ids and the attention mask.
    IdsOnly,
}

impl Task {
    pub fn has_objective(self) -> bool {
        !matches!(self, Self::Any | Self::Tagging | Self::Sequences | Self::Decoding)
    }
}

impl FromPyObject<'_, '_> for Task {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(match name.extract()? {
            "any" => Self::Any,
            "tagging" => Self::Tagging,
            "sequences" => Self::Sequences,
            "decoding" => Self::Decoding,
            "objective" => Self::Objective,
            "objective_on_labels" => Self::ObjectiveOnLabels,
            "relabelling" => Self::Relabelling,
            "ids_only" => Self::IdsOnly,
            other => return Err(PyValueError::new_err(format!("no task is named {other:?}"))),
        })
    }
}

/// `fastcollate.collators.layout.Layout`, which says what each field means.
pub struct Layout<'py> {
    pub main: Bound<'py, PyString>,
    pub pad_id: Bound<'py, PyAny>,
    pub pad_type_id: Bound<'py, PyAny>,
    pub side: Side,
    pub adds_mask: bool,
    pub width: Width,
    pub is_model_width: bool,
    pub cut: Option<(usize, Side)>,
    pub pad_values: Option<Bound<'py, PyDict>>,
    pub fields: Option<Vec<Bound<'py, PyAny>>>,
    pub loss_mask: Option<String>,
}

impl<'py> Layout<'py> {
    pub fn naming(&self) -> Naming<'_, 'py> {
        Naming { fields: self.fields.as_deref(), bare: Some(&self.main) }
    }
}

impl<'py> FromPyObject<'_, 'py> for Layout<'py> {
    type Error = PyErr;

    fn extract(layout: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (
            main,
            pad_id,
            pad_type_id,
            is_left,
            adds_mask,
            width,
            is_model_width,
            cut,
            pad_values,
            fields,
            loss_mask,
        ) = layout.extract::<(_, _, _, _, _, WidthOptions, _, Option<(usize, bool)>, _, _, _)>()?;
        let cut = cut.map(|(limit, is_left)| (limit, side(is_left)));
        let (side, width) = (side(is_left), width.into());
        Ok(Self {
            main,
            pad_id,
            pad_type_id,
            side,
            adds_mask,
            width,
            is_model_width,
            cut,
            pad_values,
            fields,
            loss_mask,
        })
    }
}
