//! Fill-in-the-middle.

use std::sync::Arc;

use fastcollate_core::Error;
use fastcollate_core::columns::{ATTENTION, IDS};
use fastcollate_core::element::Element;
use fastcollate_core::error::try_collect;
use fastcollate_core::mask::infilling::{Infilling, Order, row_with_endless_middle};
use fastcollate_core::placement::{Lines, Piece, Placement};
use fastcollate_core::rng::Chance;
use pyo3::prelude::*;

use super::{DrawOptions, Id, View, with_view};
use crate::collate::arrangement::joined;
use crate::collate::attention;
use crate::collate::options::PadOptions;
use crate::collate::placed::Placed;
use crate::error::Result;
use crate::output::Output;

/// `fastcollate.collators.infilling.Infilling`.
#[derive(FromPyObject)]
pub struct Options(
    f64,
    f64,
    [i64; 3],
    Option<i64>,
    Vec<i64>,
    Vec<i64>,
    Option<i64>,
    bool,
    Vec<i64>,
);

/// The reordered documents as a new batch, which is placed as `layout` says, and the first row in
/// which nothing ends a middle.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub fn infill(
    placed: &Placed,
    options: Options,
    layout: PadOptions<'_>,
    draws: DrawOptions,
) -> Result<(Placed, Option<usize>)> {
    with_view!(layout.ids.py(), placed, view => run(&view, &options, &layout, placed.has_packs, draws))
}

fn run<T: Id>(
    view: &View<'_, T>,
    options: &Options,
    layout: &PadOptions<'_>,
    has_packs: bool,
    draws: DrawOptions,
) -> Result<(Placed, Option<usize>)> {
    let Options(
        rate,
        suffix_first_rate,
        sentinels,
        bos,
        terminators,
        stops,
        end,
        has_files,
        headers,
    ) = options;
    let tokens = |ids: &[i64]| -> fastcollate_core::Result<Vec<T>> {
        ids.iter().map(|&id| T::from_id(id)).collect()
    };
    let [prefix, suffix, middle] = sentinels.map(T::from_id);
    let infilling = Infilling {
        rate: Chance::new(*rate),
        suffix_first_rate: Chance::new(*suffix_first_rate),
        sentinels: [prefix?, suffix?, middle?],
        bos: bos.map(T::from_id).transpose()?,
        terminators: &tokens(terminators)?,
        stops: &tokens(stops)?,
        end: end.map(T::from_id).transpose()?,
        has_files: *has_files,
        headers: &tokens(headers)?,
    };
    let (sharing, width, side) = match layout.joining {
        Some(joining) => joined(joining, layout, has_packs),
        None => (Lines::PerDocument, layout.width.clone(), layout.side),
    };
    let (py, pad) = (view.py(), layout.filler()?.and_then(<T as Element>::from_scalar));
    view.with_ids(|ids| {
        let plan = infilling.plan(&view.documents()?, ids, draws.into())?;
        let piece = |order: &Order| Piece::new(order.row, 0..order.length());
        let placement =
            Placement::new(IDS, try_collect(plan.iter().map(piece))?, sharing, &width, side)?;
        if let (Some(line), None) = (placement.short_line(), pad) {
            let problem = "needs padding; set tokenizer.pad_token, for example to the EOS token";
            return Err(Error::cell(line.row, IDS, problem).into());
        }
        let mut output = Output::new(IDS, T::DTYPE, &placement.dims())?;
        infilling.apply(ids, &plan, &placement, pad.unwrap_or(T::zeroed()), output.values());
        let mask =
            layout.joining.is_none().then(|| attention::of_padding(&placement, None, T::DTYPE));
        let placed = Placed { shares_lines: mask.is_none(), ..Placed::of(py, Arc::new(placement)) };
        placed.columns.bind(py).set_item(intern!(py, IDS), output.finish(py)?)?;
        if let Some(mask) = mask {
            placed.columns.bind(py).set_item(intern!(py, ATTENTION), mask?.finish(py)?)?;
        }
        Ok((placed, row_with_endless_middle(&plan, has_packs)))
    })
}
