//! Span corruption.

use fastcollate_core::Error;
use fastcollate_core::layout::Side;
use fastcollate_core::mask::spans::{Corrupted, Noise, SpanCorruption};
use fastcollate_core::width::Width;
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::{DrawOptions, Id, View, with_view};
use crate::collate::WidthOptions;
use crate::collate::padding::Padded;
use crate::error::Result;

from_attributes! {
    /// `fastcollate.collators.spans.Spans`.
    pub struct Spans<'py> {
        density: f64,
        mean_span: f64,
        sentinels: PyReadonlyArray1<'py, i64>,
        eos_id: Option<i64>,
        pad_id: Option<i64>,
        is_left: bool,
    }
}

/// Replaces `input_ids`, and sets `attention_mask` and `labels`.
#[pyfunction]
pub fn corrupt_spans(
    py: Python<'_>,
    padded: &Padded,
    spans: Spans<'_>,
    width: WidthOptions,
    draws: DrawOptions,
) -> Result<()> {
    with_view!(py, padded, view => run(&view, &spans, &width.into(), draws))
}

fn run<T: Id>(
    view: &View<'_, T>,
    spans: &Spans<'_>,
    width: &Width,
    draws: DrawOptions,
) -> Result<()> {
    let grid = view.grid()?;
    let sentinels = spans.sentinels.as_array();
    let sentinels =
        sentinels.iter().map(|&id| T::from_id(id)).collect::<fastcollate_core::Result<Vec<_>>>()?;
    let corruption = SpanCorruption {
        noise: Noise { density: spans.density, mean_span: spans.mean_span },
        sentinels: &sentinels,
        eos: spans.eos_id.map(T::from_id).transpose()?,
        pad: T::from_id(spans.pad_id.unwrap_or(0))?,
        side: if spans.is_left { Side::Left } else { Side::Right },
    };
    let (inputs, attention, labels) = view.with_ids(|ids| {
        let plan = corruption.plan(&grid, ids)?;
        let input_width = width.of("input_ids", plan.iter().map(|counts| counts.input_length()))?;
        let label_width = width.of("labels", plan.iter().map(|counts| counts.label_length()))?;
        if let (Some(row), None) =
            (plan.iter().position(|c| c.input_length() < input_width), spans.pad_id)
        {
            return Err(Error::cell(
                row,
                "input_ids",
                "needs padding; set the tokenizer's pad token",
            )
            .into());
        }
        let mut inputs = view.output("input_ids", input_width)?;
        let mut attention = view.output("attention_mask", input_width)?;
        let mut labels = view.output("labels", label_width)?;
        let mut out = Corrupted {
            ids: inputs.values(),
            attention: attention.values(),
            labels: labels.values(),
        };
        corruption.apply(&grid, ids, &plan, draws.into(), &mut out)?;
        Ok((inputs, attention, labels))
    })?;
    view.set("input_ids", inputs)?;
    view.set("attention_mask", attention)?;
    view.set("labels", labels)
}

/// The length of the input that a row of `length` tokens becomes.
#[pyfunction]
pub fn corrupted_length(length: usize, ends_with_eos: bool, density: f64, mean_span: f64) -> usize {
    Noise { density, mean_span }.counts(length, ends_with_eos).input_length()
}
