//! The named tuples of `fastcollate.collators.shared.pad_options`, which explains each field.

use fastcollate_core::columns::{IGNORE, LABELS, Pad, Role, role};
use fastcollate_core::documents::Cut;
use fastcollate_core::element::Scalar;
use fastcollate_core::media;
use fastcollate_core::placement::Side;
use fastcollate_core::prepadded::PadToken;
use fastcollate_core::width::{Padding, Width};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyString};

use crate::error::Result;
use crate::input::table::Naming;
use crate::input::value::scalar;

named_tuple! {
    pub struct WidthOptions {
        pads: bool,
        fixed: Option<usize>,
        buckets: Option<Vec<usize>>,
        multiple: usize,
    }
}

impl From<WidthOptions> for Width {
    fn from(WidthOptions { pads, fixed, buckets, multiple }: WidthOptions) -> Self {
        let padding = match (pads, fixed, buckets) {
            (false, ..) => Padding::Off,
            (_, Some(width), _) => Padding::To(width),
            (_, _, Some(buckets)) => Padding::Buckets(buckets),
            _ => Padding::Longest,
        };
        Self { padding, multiple_of: multiple }
    }
}

pub fn side(is_left: bool) -> Side {
    if is_left { Side::Left } else { Side::Right }
}

named_tuple! {
    #[derive(Clone, Copy)]
    pub struct Truncation {
        length: usize,
        is_left: bool,
    }
}

impl From<Truncation> for Cut {
    fn from(Truncation { length, is_left }: Truncation) -> Self {
        Self { limit: length, side: side(is_left) }
    }
}

named_tuple! {
    #[derive(Clone, Copy)]
    pub struct PadRoles {
        is_bos: bool,
        is_eos: bool,
    }
}

/// What a collator takes the rows' labels to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Labels {
    /// Whatever their shape suggests.
    Any,
    PerToken,
    /// A separate sequence, padded on the tokenizer's side.
    Sequence,
    /// A separate sequence, padded on the right, since a decoder's inputs are made from it.
    Decoded,
    /// One for each token, or else a class for each row or document.
    Flattened,
    /// Only compared with those that an objective makes.
    Compared,
    /// Replaced by an objective's labels, without being read.
    Replaced,
}

#[allow(clippy::struct_excessive_bools)]
pub struct Task {
    pub labels: Labels,
    pub label_pad: Scalar,
    pub has_objective: bool,
    pub only: Option<Vec<PyBackedStr>>,
    pub widens_ids: bool,
    pub keeps_strings: bool,
    pub reports_dropped: bool,
}

impl Task {
    pub const ANY: Self = Self {
        labels: Labels::Any,
        label_pad: Scalar::Int(IGNORE),
        has_objective: false,
        only: None,
        widens_ids: false,
        keeps_strings: false,
        reports_dropped: false,
    };

    pub fn keeps(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|names| names.iter().any(|kept| &**kept == name))
    }
}

named_tuple! {
    #[allow(clippy::struct_excessive_bools)]
    pub struct GivenTask<'py> {
        labels: Bound<'py, PyString>,
        label_pad: Bound<'py, PyAny>,
        has_objective: bool,
        only: Option<Vec<PyBackedStr>>,
        widens_ids: bool,
        keeps_strings: bool,
        reports_dropped: bool,
    }
}

impl<'py> FromPyObject<'_, 'py> for Task {
    type Error = PyErr;

    fn extract(task: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let given: GivenTask = task.extract()?;
        let labels = match given.labels.to_str()? {
            "any" => Labels::Any,
            "per token" => Labels::PerToken,
            "sequence" => Labels::Sequence,
            "decoded" => Labels::Decoded,
            "flattened" => Labels::Flattened,
            "compared" => Labels::Compared,
            "replaced" => Labels::Replaced,
            other => return Err(PyValueError::new_err(format!("labels can't be {other:?}"))),
        };
        Ok(Self {
            labels,
            label_pad: scalar("label_pad_token_id", &given.label_pad)?,
            has_objective: given.has_objective,
            only: given.only,
            widens_ids: given.widens_ids,
            keeps_strings: given.keeps_strings,
            reports_dropped: given.reports_dropped,
        })
    }
}

named_tuple! {
    pub struct GivenJoining<'py> {
        capacity: Option<usize>,
        is_per_row: bool,
        has_block_mask: bool,
        pad_id: Option<Bound<'py, PyAny>>,
    }
}

#[derive(Clone, Copy)]
pub struct Joining {
    pub capacity: Option<usize>,
    pub is_per_row: bool,
    pub has_block_mask: bool,
    pub pad_id: Option<Scalar>,
}

#[allow(clippy::struct_excessive_bools)]
pub struct PadOptions<'py> {
    pub ids: Bound<'py, PyString>,
    pub pad_id: Bound<'py, PyAny>,
    pub pad_type_id: Bound<'py, PyAny>,
    pub side: Side,
    pub adds_mask: bool,
    pub width: Width,
    pub is_model_width: bool,
    pub cut: Option<Cut>,
    pub pad_values: Option<Bound<'py, PyDict>>,
    pub fields: Option<Vec<Bound<'py, PyAny>>>,
    pub loss_mask: Option<String>,
    pub joining: Option<Joining>,
    pub unpadding: Option<PadRoles>,
    pub has_token_labels: bool,
    pub has_features: bool,
    pub prefix: Bound<'py, PyString>,
    pub has_media: bool,
    pub concatenated: Option<Vec<PyBackedStr>>,
}

impl<'py> PadOptions<'py> {
    pub fn naming(&self) -> Naming<'_, 'py> {
        Naming { fields: self.fields.as_deref(), bare: Some(&self.ids) }
    }

    pub fn concatenates(&self, name: &str) -> bool {
        self.has_media && media::NAMES.contains(&name)
            || self.concatenated.iter().flatten().any(|chosen| &**chosen == name)
    }

    /// A known column's pad value. It is `None` if that is a pad token which does not exist.
    pub fn pad(&self, pad: Pad) -> Result<Option<Scalar>> {
        match pad {
            Pad::Token if self.pad_id.is_none() => Ok(None),
            Pad::Token => scalar("pad_token_id", &self.pad_id).map(Some),
            Pad::TokenType => scalar("pad_token_type_id", &self.pad_type_id).map(Some),
            Pad::Value(value) => Ok(Some(Scalar::Int(value))),
        }
    }

    /// The value that pads the ids.
    pub fn filler(&self) -> Result<Option<Scalar>> {
        self.joining.map_or_else(|| self.pad(Pad::Token), |joining| Ok(joining.pad_id))
    }

    /// The user's pad value for a column: `Some(None)` for "never pad".
    #[allow(clippy::option_option)]
    pub fn chosen_pad(&self, name: &str) -> Result<Option<Option<Scalar>>> {
        let Some(values) = &self.pad_values else { return Ok(None) };
        let value = match values.get_item(name)? {
            // Some collators rename their labels, and users name the column that they get.
            None if role(name) == Some(Role::Labels) => values.get_item(LABELS)?,
            value => value,
        };
        let read = |value: Bound<'_, PyAny>| {
            (!value.is_none()).then(|| scalar(&format!("pad_values['{name}']"), &value)).transpose()
        };
        value.map(read).transpose()
    }

    /// The width and side for padding labels that are a separate sequence. transformers pads them
    /// to `max_length` only if the user gave it, not the tokenizer.
    pub fn for_sequences(&self, labels: Labels) -> (Width, Side) {
        let Width { padding, multiple_of } = self.width.clone();
        let padding = if self.is_model_width { Padding::Longest } else { padding };
        (
            Width { padding, multiple_of },
            if labels == Labels::Decoded { Side::Right } else { self.side },
        )
    }

    /// Whether a decoder-only model's labels could end up apart from their tokens, if they were
    /// padded by themselves.
    pub fn could_shift_labels(&self) -> bool {
        self.side == Side::Left || self.cut.is_some()
    }

    /// The id that marks padding which a row came with. It is `None` for audio features, since
    /// silence is not padding.
    pub fn pad_token_id(&self) -> Option<i64> {
        let is_usable = !self.has_features && !self.pad_id.is_none();
        is_usable.then(|| self.pad_id.extract().ok()).flatten()
    }

    /// The pad token, if runs of it are to be removed.
    pub fn removed_token(&self) -> Option<PadToken> {
        let (roles, id) = self.unpadding.zip(self.pad_token_id())?;
        Some(PadToken { id, is_bos: roles.is_bos, is_eos: roles.is_eos })
    }
}

named_tuple! {
    /// [`PadOptions`] as Python gives them.
    #[allow(clippy::struct_excessive_bools)]
    pub struct GivenOptions<'py> {
        ids: Bound<'py, PyString>,
        pad_id: Bound<'py, PyAny>,
        pad_type_id: Bound<'py, PyAny>,
        is_left: bool,
        adds_mask: bool,
        width: WidthOptions,
        is_model_width: bool,
        cut: Option<Truncation>,
        pad_values: Option<Bound<'py, PyDict>>,
        fields: Option<Vec<Bound<'py, PyAny>>>,
        loss_mask: Option<String>,
        joining: Option<GivenJoining<'py>>,
        unpadding: Option<PadRoles>,
        has_token_labels: bool,
        has_features: bool,
        prefix: Bound<'py, PyString>,
        has_media: bool,
        concatenated: Option<Vec<PyBackedStr>>,
    }
}

impl<'py> FromPyObject<'_, 'py> for PadOptions<'py> {
    type Error = PyErr;

    fn extract(options: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let given: GivenOptions = options.extract()?;
        let joining = given.joining.map(|joining| {
            let GivenJoining { capacity, is_per_row, has_block_mask, pad_id } = joining;
            let pad_id = pad_id.map(|id| scalar("pad_token_id", &id)).transpose()?;
            PyResult::Ok(Joining { capacity, is_per_row, has_block_mask, pad_id })
        });
        Ok(Self {
            ids: given.ids,
            pad_id: given.pad_id,
            pad_type_id: given.pad_type_id,
            side: side(given.is_left),
            adds_mask: given.adds_mask,
            width: given.width.into(),
            is_model_width: given.is_model_width,
            cut: given.cut.map(Cut::from),
            pad_values: given.pad_values,
            fields: given.fields,
            loss_mask: given.loss_mask,
            joining: joining.transpose()?,
            unpadding: given.unpadding,
            has_token_labels: given.has_token_labels,
            has_features: given.has_features,
            prefix: given.prefix,
            has_media: given.has_media,
            concatenated: given.concatenated,
        })
    }
}
