//! `fastcollate._native`: reads Python's rows, runs the kernels, and returns NumPy arrays.

#[macro_use]
mod first_use;
#[macro_use]
mod named_tuple;

#[cfg(target_os = "linux")]
mod allocator;
mod collate;
mod compact;
mod counter;
mod error;
mod framework;
mod handover;
mod input;
mod inspect;
mod memoized;
mod objectives;
mod output;
mod pack;
mod tokenizer;
mod transfer;

use pyo3::prelude::*;

#[cfg(any(PyPy, GraalPy, Py_LIMITED_API))]
compile_error!("fastcollate reads lists in place, so it needs CPython and its full C API");

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        collate::{
            boundaries::add_boundaries,
            choices::place_choices,
            known::{are_labels, known_columns},
            place::{place, place_without_ids},
            placed::{Notes, Placed},
            plain::{cast, columns, pad, some_columns},
            preference::{place_pairs, place_unpaired},
            stack::stack,
        },
        compact::{TokenPlan, group_rows, plan_tokens},
        counter::fetch_add,
        handover::make_batch,
        input::{
            arrow::ArrowNumbers,
            flat::{SliceReader, document_ends},
            mapped_file::MappedFile,
        },
        inspect::{Contents, SpecialIds, contents_of, row_lengths},
        memoized::Memoized,
        objectives::{
            causal::{causal_labels, hide_first_labels, hide_labels},
            infilling::infill,
            masked_lm::mask_tokens,
            permutation::permute,
            replies::{Marker, OtherTurns, Spelling, reply_labels},
            spans::{corrupt_spans, corrupted_length},
            trim::trim,
            vision::{add_mrope, count_tokens},
        },
        pack::{ArrowColumn, pack_positions, plan_packs, plan_pieces, reserve_space},
        tokenizer::StockTokenizers,
        transfer::{shrink, unshrink},
    };
    use pyo3::prelude::*;

    /// For tests and benchmarks: whether to do without the widest vectors.
    #[pyfunction]
    fn use_baseline(only: bool) {
        fastcollate_core::simd::use_baseline(only);
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // rust-numpy panics if it meets a missing NumPy later.
        module.py().import("numpy")?;
        crate::first_use::prepare(module.py())?;
        module.add("READS_INTEGERS_DIRECTLY", crate::input::pylong::verify_layout(module.py())?)?;
        module.add("MEDIA_COLUMNS", fastcollate_core::media::NAMES)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
