//! Adds the columns that tell a model where one document ends and the next begins.

use fastcollate_core::boundaries::Boundaries;
use fastcollate_core::columns::{ATTENTION, POSITIONS};
use fastcollate_core::element::{DType, Element, Scalar};
use fastcollate_core::placement::Placement;
use fastcollate_core::shape::{MAX_ELEMENTS, check_size};
use fastcollate_core::{Error, with_element};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::attention;
use super::placed::Placed;
use crate::error::Result;
use crate::framework::Framework;
use crate::output::Output;

named_tuple! {
    /// `fastcollate.collators.shared.joining.Boundaries`, which says what each field means.
    pub struct Options<'py> {
        position_ids_start: Option<i64>,
        padding_positions: Bound<'py, PyString>,
        seq_idx: bool,
        offsets_multiple: Option<usize>,
        segment_ids: bool,
        mask: Option<Bound<'py, PyString>>,
        mask_dtype: Bound<'py, PyString>,
    }
}

#[pyfunction]
pub fn add_boundaries(placed: &Placed, options: Options<'_>, framework: Framework) -> Result<()> {
    let py = options.mask_dtype.py();
    let (columns, long) = (placed.columns.bind(py), framework.dtypes().long);
    let placement =
        placed.placement.as_ref().ok_or_else(|| Error::Batch("the rows were not joined".into()))?;
    let (boundaries, dims) = (Boundaries::new(placement)?, placement.dims());
    if let Some(first) = options.position_ids_start {
        let mut positions = Output::new(POSITIONS, long, &dims)?;
        let end = i64::try_from(boundaries.longest()).ok().and_then(|n| first.checked_add(n));
        if !end.is_some_and(|end| [first, end].iter().all(|&n| long.holds(Scalar::Int(n)))) {
            return Err(Error::column(
                POSITIONS,
                format!("positions from {first} do not fit {long}"),
            )
            .into());
        }
        let padding = options.padding_positions.to_str()?;
        with_element!(long, T => {
            let positions = positions.values::<T>();
            boundaries.positions(positions, first);
            match padding {
                "capped" => boundaries.cap_padding(positions),
                "zero" => placement.fill_padding(positions, bytemuck::Zeroable::zeroed()),
                _ => {}
            }
        });
        columns.set_item(intern!(py, POSITIONS), positions.finish(py)?)?;
    }
    if options.seq_idx {
        let mut numbers = Output::new("seq_idx", DType::I32, &dims)?;
        boundaries.numbers(numbers.values());
        columns.set_item(intern!(py, "seq_idx"), numbers.finish(py)?)?;
    }
    if let Some(multiple) = options.offsets_multiple {
        add_flash_arguments(columns, &boundaries, multiple)?;
    }
    if options.segment_ids {
        let mut segments = Output::new("segment_ids", DType::I32, &dims)?;
        boundaries.segment_ids(segments.values());
        columns.set_item(intern!(py, "segment_ids"), segments.finish(py)?)?;
    }
    let mask = match options.mask.as_ref().map(PyStringMethods::to_str).transpose()? {
        None => return Ok(()),
        Some("padding") => attention::of_padding(placement, None, long)?,
        Some(kind) => {
            block_mask(placement, &boundaries, kind == "causal", options.mask_dtype.to_str()?)?
        }
    };
    Ok(columns.set_item(intern!(py, ATTENTION), mask.finish(py)?)?)
}

pub fn block_mask_dims(placement: &Placement) -> Result<[usize; 4]> {
    let [lines, width] = placement.dims();
    let dims = [lines, 1, width, width];
    let problem = |_| {
        format!(
            "a block mask of shape {dims:?} has more than {MAX_ELEMENTS} elements, which is \
             the limit; use fewer rows, or a smaller capacity"
        )
    };
    check_size(ATTENTION, &dims).map_err(|error| Error::column(ATTENTION, problem(error)))?;
    Ok(dims)
}

/// Builds the additive mask that keeps attention within each document.
///
/// NumPy has no bfloat16, so such a mask holds its bits as int16, for the framework to view.
fn block_mask(
    placement: &Placement,
    boundaries: &Boundaries,
    is_causal: bool,
    dtype: &str,
) -> Result<Output> {
    let (dtype, least) = match dtype {
        "bfloat16" => (DType::I16, Scalar::Int(0xFF7F_u16.cast_signed().into())),
        "float16" => (DType::F16, Scalar::Float(-65504.0)),
        "float64" => (DType::F64, Scalar::Float(f64::MIN)),
        _ => (DType::F32, Scalar::Float(f32::MIN.into())),
    };
    let mut mask = Output::new(ATTENTION, dtype, &block_mask_dims(placement)?)?;
    let misfit = || Error::column(ATTENTION, format!("{least} does not fit {dtype}"));
    with_element!(dtype, T => {
        boundaries.block_mask::<T>(mask.values(), is_causal, T::from_scalar(least).ok_or_else(misfit)?);
    });
    Ok(mask)
}

/// Adds flash attention's `cu_seq_lens_*` and `max_length_*`. Empty documents round the count of
/// offsets up to a multiple of `multiple`.
fn add_flash_arguments(
    columns: &Bound<'_, PyDict>,
    boundaries: &Boundaries,
    multiple: usize,
) -> Result<()> {
    let (py, offsets) = (columns.py(), boundaries.offsets());
    let count = offsets.clone().count().next_multiple_of(multiple.max(1));
    let padded = offsets.clone().chain(offsets.last().into_iter().cycle());
    for key in [intern!(py, "cu_seq_lens_q"), intern!(py, "cu_seq_lens_k")] {
        let mut output = Output::new("cu_seq_lens", DType::I32, &[count])?;
        for (slot, offset) in output.values().iter_mut().zip(padded.clone()) {
            // The size is within the limit on a column, which is int32's.
            *slot = i32::try_from(offset).unwrap_or(i32::MAX);
        }
        columns.set_item(key, output.finish(py)?)?;
    }
    let longest = boundaries.longest();
    columns.set_item(intern!(py, "max_length_q"), longest)?;
    Ok(columns.set_item(intern!(py, "max_length_k"), longest)?)
}
