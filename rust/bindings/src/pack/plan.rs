//! Runs the planner on Python's lengths.

use std::time::{Duration, Instant};

use fastcollate_core::Error;
use fastcollate_core::error::{try_collect, try_vec};
use fastcollate_core::pack::{Interrupt, Pieces, Plan, Strategy, check_length, check_row_count};
use fastcollate_core::rng::Rng;
use numpy::{IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::error::{Failure, Result};

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// Below this many rows, planning is quicker than waiting to get the GIL back.
const ROWS_WORTH_DETACHING: usize = 1 << 14;
/// Looking takes the GIL, for which a busy thread makes us wait 5 ms.
const BETWEEN_LOOKS_FOR_SIGNALS: Duration = Duration::from_millis(50);

/// The plan's indices, its offsets and its count of tokens. With a `key`, packs trade rows.
#[pyfunction]
#[pyo3(signature = (lengths, capacity, key = None))]
pub fn plan_packs<'py>(
    lengths: &Bound<'py, PyAny>,
    capacity: u32,
    key: Option<[u64; 2]>,
) -> Result<(Array<'py, i64>, Array<'py, i64>, u64)> {
    let py = lengths.py();
    let lengths = read_lengths(lengths, capacity)?;
    let plan = search(py, lengths.len(), move |stop| {
        let mut plan = Plan::new(&lengths, capacity, stop)?;
        if let Some(key) = key {
            plan.exchange(&lengths, capacity, &mut Rng::new(key, [0, 0]), stop)?;
        }
        Ok(plan)
    })?;
    Ok((widened(py, &plan.indices)?, widened(py, &plan.offsets)?, plan.tokens))
}

/// The rows, starts and lengths of the pieces, and the offsets of the packs.
#[pyfunction]
#[expect(clippy::type_complexity, reason = "the tuple is the signature that Python sees")]
pub fn plan_pieces<'py>(
    lengths: &Bound<'py, PyArray1<u64>>,
    capacity: u32,
    strategy: &str,
) -> Result<(Array<'py, i64>, Array<'py, u64>, Array<'py, u32>, Array<'py, i64>)> {
    let py = lengths.py();
    let strategy = match strategy {
        "bfd" => Strategy::Truncate,
        "bfd_split" => Strategy::Split,
        "wrapped" => Strategy::Wrap,
        _ => return Err(PyValueError::new_err(format!("unknown strategy '{strategy}'")).into()),
    };
    // No other thread has this array: the caller made it.
    let lengths = lengths.try_readonly().map_err(PyErr::from)?;
    let lengths = lengths.as_slice()?;
    let pieces = search(py, lengths.len(), |stop| Pieces::new(lengths, capacity, strategy, stop))?;
    Ok((
        widened(py, &pieces.rows)?,
        pieces.starts.into_pyarray(py),
        pieces.lengths.into_pyarray(py),
        widened(py, &pieces.offsets)?,
    ))
}

/// Lets other threads run during a long search, and stops it if a signal handler raises.
fn search<T: Send>(
    py: Python<'_>,
    rows: usize,
    work: impl FnOnce(&mut Interrupt) -> fastcollate_core::Result<T> + Send,
) -> Result<T> {
    let run = || {
        let (mut raised, mut looked) = (None, Instant::now());
        let result = work(&mut Interrupt::new(&mut || {
            if looked.elapsed() >= BETWEEN_LOOKS_FOR_SIGNALS {
                raised = Python::try_attach(|py| py.check_signals().err()).flatten();
                looked = Instant::now();
            }
            raised.is_some()
        }));
        result.map_err(|error| raised.map_or_else(|| error.into(), Failure::from))
    };
    if rows < ROWS_WORTH_DETACHING { run() } else { py.detach(run) }
}

/// Copies the lengths, so that the search can't see another thread change them.
fn read_lengths(source: &Bound<'_, PyAny>, capacity: u32) -> Result<Vec<u32>> {
    let rows = check_row_count(source.len()? as u64)?;
    let mut lengths = try_vec(rows)?;
    if let Ok(array) = source.extract::<PyReadonlyArray1<i64>>() {
        read_array(array.as_slice()?, capacity, &mut lengths)?;
        return Ok(lengths);
    }
    for (row, item) in source.try_iter()?.take(rows).enumerate() {
        if row % (1 << 10) == 0 {
            source.py().check_signals()?;
        }
        lengths.push(check_length(row, whole_number(row, &item?)?, capacity)?);
    }
    Ok(lengths)
}

fn read_array(values: &[i64], capacity: u32, lengths: &mut Vec<u32>) -> Result<()> {
    // With no early exit the loop is vectorised; the row at fault is looked for only if it exists.
    let mut all_fit = true;
    lengths.extend(values.iter().map(|&value| {
        let fits = (0..=capacity.into()).contains(&value);
        all_fit &= fits;
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it fits")]
        if fits { value as u32 } else { 0 }
    }));
    if !all_fit {
        for (row, &value) in values.iter().enumerate() {
            check_length(row, value, capacity)?;
        }
    }
    Ok(())
}

fn whole_number(row: usize, item: &Bound<'_, PyAny>) -> Result<i64> {
    // Ctrl-C may strike in the item's own `__index__` or `__int__`.
    let must_pass = |error: &PyErr| !error.is_instance_of::<PyException>(item.py());
    match item.extract() {
        Ok(number) => return Ok(number),
        Err(error) if must_pass(&error) => return Err(error.into()),
        Err(_) => {}
    }
    // `7.0` equals its integer, where `7.5` and `"7"` don't.
    let number = item.py().get_type::<PyInt>().call1((item,));
    match number.and_then(|number| Ok((number.eq(item)?, number.extract()?))) {
        Ok((true, number)) => Ok(number),
        Err(error) if must_pass(&error) => Err(error.into()),
        _ => {
            let found = item.py().import("reprlib")?.call_method1("repr", (item,))?;
            let problem = format!(
                "found {found}, which is not a length from 0 to the capacity; \
                 give each row's number of tokens"
            );
            Err(Error::Row { row, problem }.into())
        }
    }
}

fn widened<'py>(py: Python<'py>, values: &[u32]) -> Result<Array<'py, i64>> {
    Ok(try_collect(values.iter().map(|&value| i64::from(value)))?.into_pyarray(py))
}
