//! The packing planner, against placing one row at a time.

#![no_main]

#[path = "../../rust/core/tests/naive/choices.rs"]
mod choices;
#[path = "../../rust/core/tests/naive/planner.rs"]
mod planner;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| planner::check(&mut choices::Choices::new(bytes)));
