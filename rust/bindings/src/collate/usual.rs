//! A shortcut for the usual batch: a tokenizer's integers, and perhaps a label for each row or token.
//!
//! Planning takes longer than copying when rows are short. Here the ids alone give the plan, and
//! every other cell is checked as it is copied. The shortcut gives exactly what [`Job`] would, or
//! nothing: it words no error, and leaves any batch with a doubt in it to the general rules.
//!
//! [`Job`]: super::padding::Job

use fastcollate_core::convert::convert;
use fastcollate_core::element::{DType, Element, Kind, Scalar};
use fastcollate_core::error::{try_collect, try_vec};
use fastcollate_core::layout::Piece;
use fastcollate_core::simd::fill;
use fastcollate_core::with_element;
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt};

use super::options::Layout;
use super::padding::write_mask;
use super::rules::{ATTENTION, is_label};
use crate::error::Result;
use crate::input::array::{dtype_of, plain_bytes};
use crate::input::table::{Column, Table};
use crate::input::{prefetch, pylist};
use crate::output::Output;

/// Past this many elements in a column planning costs nothing to speak of, and a fault should be
/// found before any memory is taken.
const MAX_ELEMENTS: usize = 1 << 22;

/// The padded columns with `int` as their dtype, if the batch is a usual one.
pub fn pad<'py>(
    table: &Table<'py>,
    layout: &Layout<'py>,
    int: DType,
) -> Result<Option<Bound<'py, PyDict>>> {
    let outputs = match int {
        DType::I64 => write::<i64>(table, layout),
        DType::I32 => write::<i32>(table, layout),
        _ => None,
    };
    let Some(outputs) = outputs else { return Ok(None) };
    let py = layout.main.py();
    let columns = PyDict::new(py);
    let keys = table.columns.iter().map(|column| &column.key);
    for (key, output) in keys.chain([intern!(py, ATTENTION).as_any()]).zip(outputs) {
        columns.set_item(key, output.finish(py)?)?;
    }
    Ok(Some(columns))
}

/// How a column is written.
#[derive(Clone, Copy)]
enum Plan<T> {
    PaddedWith(T),
    Classes,
}

/// The table's columns in order, then the attention mask if one is to be added.
fn write<T: Element>(table: &Table<'_>, layout: &Layout<'_>) -> Option<Vec<Output>> {
    if layout.pad_values.is_some() || layout.loss_mask.is_some() || table.is_bare {
        return None;
    }
    let main = layout.main.to_str().ok()?;
    let ids = table.get(main)?.cells()?;
    // Row 0 shows nearly every batch that is not a usual one, before any work is done.
    let first = (length(&ids[0])?, is_array(&ids[0]));
    let plan = |column: &Column<'_>| {
        let cell = &column.cells()?[0];
        let pad = match column.name.as_str() {
            name if name == main => integer(&layout.pad_id)?,
            "token_type_ids" => integer(&layout.pad_type_id)?,
            "special_tokens_mask" => T::from_scalar(Scalar::Int(1))?,
            ATTENTION => T::zeroed(),
            name if !is_label(name) => return None,
            _ if cell.is_exact_instance_of::<PyInt>() => return Some(Plan::Classes),
            _ => T::from_scalar(Scalar::Int(-100))?,
        };
        // Lists and arrays are not mixed: beside lists of ids, an array may keep its own dtype.
        ((length(cell)?, is_array(cell)) == first).then_some(Plan::PaddedWith(pad))
    };
    table.columns.iter().try_for_each(|column| plan(column).map(drop))?;

    let (pieces, width) = place(ids, layout)?;
    let output = |dims: &[usize]| Output::new(main, T::DTYPE, dims).ok();
    let mut outputs = try_vec(table.columns.len() + 1).ok()?;
    for column in &table.columns {
        let cells = column.cells()?;
        let mut out;
        if let Plan::PaddedWith(pad) = plan(column)? {
            out = output(&[table.rows, width])?;
            let pad_cells = if is_array(&cells[0]) { pad_arrays } else { pad_lists };
            pad_cells(cells, &pieces, pad, out.values())?;
        } else {
            out = output(&[table.rows])?;
            for (slot, cell) in out.values::<T>().iter_mut().zip(cells) {
                *slot = integer(cell)?;
            }
        }
        outputs.push(out);
    }
    if layout.adds_mask && table.get(ATTENTION).is_none() {
        let mut mask = output(&[table.rows, width])?;
        write_mask::<T>(mask.values(), &pieces);
        outputs.push(mask);
    }
    Some(outputs)
}

fn is_array(cell: &Bound<'_, PyAny>) -> bool {
    cell.cast::<PyUntypedArray>().is_ok()
}

/// The length of a list that starts with an integer, or of a flat array of integers.
#[inline(always)]
fn length(cell: &Bound<'_, PyAny>) -> Option<usize> {
    pylist::length_if_ints(cell).or_else(|| integers(cell).map(|(_, _, length)| length))
}

fn integer<T: Element>(object: &Bound<'_, PyAny>) -> Option<T> {
    T::from_scalar(Scalar::Int(object.cast_exact::<PyInt>().ok()?.extract().ok()?))
}

/// Where each row goes, and the width. No row is empty, and none is to be cut.
fn place(ids: &[Bound<'_, PyAny>], layout: &Layout<'_>) -> Option<(Vec<Piece>, usize)> {
    let whole = |cell| Piece { take: 0..length(cell).unwrap_or(0), at: 0 };
    let mut pieces = try_collect(ids.iter().map(whole)).ok()?;
    let lengths = pieces.iter().map(|piece| piece.take.end);
    let longest = layout.cut.map_or(MAX_ELEMENTS, |(limit, _)| limit);
    if !lengths.clone().all(|length| (1..=longest).contains(&length)) {
        return None;
    }
    let width = layout.width.of("", lengths).ok()?;
    for piece in &mut pieces {
        *piece = Piece::new(piece.take.clone(), width, layout.side);
    }
    (width.checked_mul(ids.len())? <= MAX_ELEMENTS).then_some((pieces, width))
}

/// Pads each line of `out` round its piece, which `copy` fills from the row of that number.
#[inline(always)]
fn pad_lines<T: Element>(
    pieces: &[Piece],
    pad: T,
    out: &mut [T],
    copy: impl Fn(usize, &mut [T]) -> bool,
) -> Option<()> {
    let width = out.len() / pieces.len();
    for (row, (line, piece)) in out.chunks_exact_mut(width).zip(pieces).enumerate() {
        fill(&mut line[..piece.at], pad);
        copy(row, &mut line[piece.at..piece.end()]).then_some(())?;
        fill(&mut line[piece.end()..], pad);
    }
    Some(())
}

fn pad_lists<T: Element>(
    cells: &[Bound<'_, PyAny>],
    pieces: &[Piece],
    pad: T,
    out: &mut [T],
) -> Option<()> {
    pad_lines(pieces, pad, out, |row, slots| {
        cells.get(row + 1).into_iter().for_each(pylist::prefetch);
        pylist::read_run(&cells[row], slots.len(), 0, slots) == slots.len()
    })
}

fn pad_arrays<T: Element>(
    cells: &[Bound<'_, PyAny>],
    pieces: &[Piece],
    pad: T,
    out: &mut [T],
) -> Option<()> {
    // In a loop of its own, the CPU waits for many arrays' headers at once.
    let mut sources = try_vec(cells.len()).ok()?;
    for cell in cells {
        sources.push(integers(cell)?);
    }
    pad_lines(pieces, pad, out, |row, slots| {
        sources.get(row + 1).into_iter().for_each(|next| prefetch::start_of(next.0));
        let (bytes, dtype, length) = sources[row];
        length == slots.len()
            && with_element!(dtype, S => convert::<S, T>(bytemuck::cast_slice(bytes), slots))
                .is_ok()
    })
}

/// The memory, dtype and length of a flat array of integers, for use before any Python code runs.
#[inline(always)]
fn integers<'a>(cell: &'a Bound<'_, PyAny>) -> Option<(&'a [u8], DType, usize)> {
    let array = cell.cast::<PyUntypedArray>().ok()?;
    let &[length] = array.shape() else { return None };
    let dtype = dtype_of(&array.dtype()).filter(|dtype| dtype.kind() == Kind::Int)?;
    Some((plain_bytes(array, dtype)?, dtype, length))
}
