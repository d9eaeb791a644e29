//! The named tuples of `fastcollate.collators.shared.pad_options`, which says what each field means.

use fastcollate_core::columns::{IGNORE, LABELS, Pad, Role, role};
use fastcollate_core::documents::Cut;
use fastcollate_core::element::Scalar;
use fastcollate_core::media;
use fastcollate_core::own_padding::PadToken;
use fastcollate_core::placement::Side;
use fastcollate_core::width::{Padding, Width};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::error::Result;
use crate::input::table::Naming;
use crate::input::value::scalar;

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

pub fn cut(option: Option<(usize, bool)>) -> Option<Cut> {
    option.map(|(limit, is_left)| Cut { limit, side: side(is_left) })
}

/// What a collator takes the rows' labels to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Labels {
    /// Whatever their shape suggests.
    Any,
    PerToken,
    /// A sequence of their own, padded on the tokenizer's side.
    Sequence,
    /// The same, but padded on the right, since a decoder's inputs are made from them.
    Decoded,
    /// One for each token, or else a class for each row or document.
    Flattened,
    /// Only compared with those that an objective makes.
    Compared,
    /// Replaced unseen.
    Replaced,
}

#[allow(clippy::struct_excessive_bools)]
pub struct Task {
    pub labels: Labels,
    pub label_pad: Scalar,
    pub has_objective: bool,
    pub only: Option<Vec<PyBackedStr>>,
    pub is_long: bool,
    pub keeps_strings: bool,
    pub reports_dropped: bool,
}

impl Task {
    pub const ANY: Self = Self {
        labels: Labels::Any,
        label_pad: Scalar::Int(IGNORE),
        has_objective: false,
        only: None,
        is_long: false,
        keeps_strings: false,
        reports_dropped: false,
    };

    pub fn keeps(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|names| names.iter().any(|kept| &**kept == name))
    }
}

impl<'py> FromPyObject<'_, 'py> for Task {
    type Error = PyErr;

    fn extract(task: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (labels, label_pad, has_objective, only, is_long, keeps_strings, reports_dropped) =
            task.extract::<(Bound<PyString>, Bound<PyAny>, _, _, _, _, _)>()?;
        let labels = match labels.to_str()? {
            "any" => Labels::Any,
            "per token" => Labels::PerToken,
            "sequence" => Labels::Sequence,
            "decoded" => Labels::Decoded,
            "flattened" => Labels::Flattened,
            "compared" => Labels::Compared,
            "replaced" => Labels::Replaced,
            other => return Err(PyValueError::new_err(format!("labels can't be {other:?}"))),
        };
        let label_pad = scalar("label_pad_token_id", &label_pad)?;
        Ok(Self { labels, label_pad, has_objective, only, is_long, keeps_strings, reports_dropped })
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
    /// Whether the pad token is the BOS and whether the EOS, if the rows' padding is removed.
    pub unpadding: Option<(bool, bool)>,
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

    /// What fills the lines of the ids.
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

    /// How labels that are a sequence of their own are padded. transformers pads them to
    /// `max_length` only if the user gave it, not the tokenizer.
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

    /// The id by which a row's own padding is known. Silence in a sound is no padding.
    pub fn pad_token_id(&self) -> Option<i64> {
        let is_usable = !self.has_features && !self.pad_id.is_none();
        is_usable.then(|| self.pad_id.extract().ok()).flatten()
    }

    /// The pad token, if runs of it are to be removed.
    pub fn removed_token(&self) -> Option<PadToken> {
        let (roles, id) = self.unpadding.zip(self.pad_token_id())?;
        Some(PadToken { id, is_bos: roles.0, is_eos: roles.1 })
    }
}

impl<'py> FromPyObject<'_, 'py> for PadOptions<'py> {
    type Error = PyErr;

    fn extract(options: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let options = options.cast::<PyTuple>()?;
        let field = |at| options.get_borrowed_item(at);
        let joining: Option<(_, _, _, Option<Bound<PyAny>>)> = field(11)?.extract()?;
        let joining = joining.map(|(capacity, is_per_row, has_block_mask, pad_id)| {
            let pad_id = pad_id.map(|id| scalar("pad_token_id", &id)).transpose()?;
            PyResult::Ok(Joining { capacity, is_per_row, has_block_mask, pad_id })
        });
        Ok(Self {
            ids: field(0)?.extract()?,
            pad_id: field(1)?.to_owned(),
            pad_type_id: field(2)?.to_owned(),
            side: side(field(3)?.extract()?),
            adds_mask: field(4)?.extract()?,
            width: field(5)?.extract::<WidthOptions>()?.into(),
            is_model_width: field(6)?.extract()?,
            cut: cut(field(7)?.extract()?),
            pad_values: field(8)?.extract()?,
            fields: field(9)?.extract()?,
            loss_mask: field(10)?.extract()?,
            joining: joining.transpose()?,
            unpadding: field(12)?.extract()?,
            has_token_labels: field(13)?.extract()?,
            has_features: field(14)?.extract()?,
            prefix: field(15)?.extract()?,
            has_media: field(16)?.extract()?,
            concatenated: field(17)?.extract()?,
        })
    }
}
