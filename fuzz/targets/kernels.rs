//! The kernels of the core, against their definitions.

#![no_main]

#[path = "../../rust/core/tests/naive/choices.rs"]
mod choices;
#[path = "../../rust/core/tests/naive/columns.rs"]
mod columns;
#[path = "../../rust/core/tests/naive/objectives.rs"]
mod objectives;
#[path = "../../rust/core/tests/naive/placement.rs"]
mod placement;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let choices = &mut choices::Choices::new(bytes);
    choices.pick(&[columns::check, objectives::check, placement::check])(choices);
});
