//! Span corruption.

use fastcollate_core::Error;
use fastcollate_core::columns::{ATTENTION, IDS, LABELS};
use fastcollate_core::mask::spans::{Counts, Noise, SpanCorruption};
use fastcollate_core::placement::{Placement, Side};
use fastcollate_core::width::Width;
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::{DrawOptions, Id, View, with_view};
use crate::collate::attention;
use crate::collate::options::{WidthOptions, side};
use crate::collate::placed::Placed;
use crate::error::{Failure, Result};
use crate::output::Output;

named_tuple! {
    /// `fastcollate.collators.spans.Spans`.
    pub struct Spans<'py> {
        density: f64,
        mean_span: f64,
        sentinels: PyReadonlyArray1<'py, i64>,
        eos_id: Option<i64>,
        appends_eos: bool,
        pad_id: Option<i64>,
        is_left: bool,
    }
}

/// Replaces `input_ids`, and sets `attention_mask` and `labels`.
#[pyfunction]
pub fn corrupt_spans(
    py: Python<'_>,
    placed: &Placed,
    spans: Spans<'_>,
    width: WidthOptions,
    draws: DrawOptions,
) -> Result<()> {
    with_view!(py, placed, view => run(&view, &spans, &width.into(), draws))
}

fn run<T: Id>(
    view: &View<'_, T>,
    spans: &Spans<'_>,
    width: &Width,
    draws: DrawOptions,
) -> Result<()> {
    let documents = view.documents()?;
    let sentinels = spans.sentinels.as_array();
    let sentinels =
        sentinels.iter().map(|&id| T::from_id(id)).collect::<fastcollate_core::Result<Vec<_>>>()?;
    let corruption = SpanCorruption {
        noise: Noise { density: spans.density, mean_span: spans.mean_span },
        sentinels: &sentinels,
        eos: spans.eos_id.map(T::from_id).transpose()?,
        appends_eos: spans.appends_eos,
    };
    let (inputs, attention, labels) = view.with_ids(|ids| {
        let plan = corruption.plan(&documents, ids)?;
        let row_of = |number| view.placement.documents().nth(number).map_or(0, |one| one.row);
        let place = |name, length: fn(Counts) -> usize, side| {
            let placement = Placement::padded(name, plan.iter().copied().map(length), width, side);
            placement.map_err(|error| {
                Failure::from(error).restated(|nth, problem| (row_of(nth), problem))
            })
        };
        let input_places = place(IDS, Counts::input_length, side(spans.is_left))?;
        if let (Some(line), None) = (input_places.short_line(), spans.pad_id) {
            let problem = "needs padding; set the tokenizer's pad token";
            return Err(Error::cell(row_of(line.row), IDS, problem).into());
        }
        let label_places = place(LABELS, Counts::label_length, Side::Right)?;
        let mut inputs = Output::new(IDS, T::DTYPE, &input_places.dims())?;
        let mut labels = Output::new(LABELS, T::DTYPE, &label_places.dims())?;
        input_places.fill_padding(inputs.values(), T::from_id(spans.pad_id.unwrap_or(0))?);
        label_places.fill_padding(labels.values(), T::IGNORE);
        corruption.apply(
            (&documents, ids),
            &plan,
            draws.into(),
            (&input_places, inputs.values()),
            (&label_places, labels.values()),
        )?;
        Ok((inputs, attention::of_padding(&input_places, None, T::DTYPE)?, labels))
    })?;
    view.set(IDS, inputs)?;
    view.set(ATTENTION, attention)?;
    view.set(LABELS, labels)
}

/// The length of the input that a row of `length` tokens becomes.
#[pyfunction]
pub fn corrupted_length(length: usize, ends_with_eos: bool, density: f64, mean_span: f64) -> usize {
    Noise { density, mean_span }.counts(length, ends_with_eos).input_length()
}
