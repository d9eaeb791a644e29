//! The planners of `compact`.

use fastcollate_core::compact::{self, Batch, Price, Size};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::error::Result;

/// The core's `TokenPlan`.
#[pyclass(frozen, get_all, module = "fastcollate._native")]
pub struct TokenPlan {
    sources: Py<PyArray1<i64>>,
    slots: Py<PyArray1<i64>>,
    keys: Py<PyArray1<i64>>,
    query_offsets: Py<PyArray1<i64>>,
    key_offsets: Py<PyArray1<i64>>,
}

#[pyfunction]
pub fn plan_tokens(
    kept: PyReadonlyArray1<'_, u8>,
    starts: PyReadonlyArray1<'_, u8>,
    features: PyReadonlyArray1<'_, i64>,
) -> Result<TokenPlan> {
    let plan = compact::plan_tokens(Batch {
        kept: kept.as_slice()?,
        starts: starts.as_slice()?,
        features: features.as_slice()?,
    })?;
    #[expect(clippy::cast_possible_wrap, reason = "these index arrays in memory")]
    let array = |indices: Vec<usize>| {
        let signed: Vec<i64> = indices.into_iter().map(|index| index as i64).collect();
        signed.into_pyarray(kept.py()).unbind()
    };
    Ok(TokenPlan {
        sources: array(plan.sources),
        slots: array(plan.slots),
        keys: array(plan.keys),
        query_offsets: array(plan.query_offsets),
        key_offsets: array(plan.key_offsets),
    })
}

/// The keyword arguments are the fields of the core's `Price`.
#[pyfunction]
#[pyo3(signature = (queries, keys, *, call, query = 0.0, key = 0.0, pair = 0.0))]
pub fn group_rows(
    queries: Vec<usize>,
    keys: Vec<usize>,
    call: f64,
    query: f64,
    key: f64,
    pair: f64,
) -> Vec<Vec<usize>> {
    let size = |(queries, keys)| Size { queries, keys };
    let sizes: Vec<Size> = queries.into_iter().zip(keys).map(size).collect();
    compact::group(&sizes, &Price { call, query, key, pair })
}
