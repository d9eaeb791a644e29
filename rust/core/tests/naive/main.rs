//! Compares the core with naive versions, on seeded bytes. `fuzz/` runs the same checks for longer.

mod choices;
mod columns;
mod compact;
mod objectives;
mod placement;
mod planner;

use choices::Choices;
use fastcollate_core::rng::Rng;

fn on_seeded_bytes(cases: u64, check: fn(&mut Choices)) {
    for case in 0..cases {
        let mut rng = Rng::new([0, 0], [case, 0]);
        let bytes: Vec<u8> = (0..256).flat_map(|_| rng.draw().to_le_bytes()).collect();
        check(&mut Choices::new(&bytes));
    }
}

#[test]
fn column_kernels_equal_their_definitions() {
    on_seeded_bytes(4000, columns::check);
}

#[test]
fn every_token_lies_in_its_document_on_its_line() {
    on_seeded_bytes(3000, placement::check);
}

#[test]
fn objectives_keep_their_promises() {
    on_seeded_bytes(2000, objectives::check);
}

#[test]
fn plans_place_every_token_and_lose_to_no_naive_plan() {
    on_seeded_bytes(1000, planner::check);
}

#[test]
fn each_unique_token_is_computed_once_with_the_keys_of_its_row() {
    on_seeded_bytes(3000, compact::check_tokens);
}

#[test]
fn a_grouping_is_the_cheapest_of_all_cuts() {
    on_seeded_bytes(300, compact::check_groups);
}
