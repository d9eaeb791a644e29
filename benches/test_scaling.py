"""How a collator's time grows with its batch, and what wider vectors gain."""

from functools import partial

import pytest

import fastcollate
import workloads
from fastcollate import _native

COLLATORS = {
    "padding": fastcollate.DataCollatorWithPadding,
    "masked LM": partial(fastcollate.DataCollatorForLanguageModeling, seed=0, per_example=True),
    "flattening": lambda tokenizer: fastcollate.DataCollatorWithFlattening(),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_ten_times_the_rows_and_ten_times_the_length(race, name):
    """Each contender collates the same tokens, so each meets the same caches.

    They come as ten medium batches, as one of ten times the rows, or as one with ten rows joined
    into each. Linear cost is thus a ratio of 1. One medium batch alone stays in a faster cache.
    """
    collate, rows = COLLATORS[name](workloads.tokenizer()), workloads.rows("medium", count=640)
    tenths = [rows[at : at + 64] for at in range(0, 640, 64)]
    joined = [
        {key: [value for tenth in tenths for value in tenth[row][key]] for key in rows[0]}
        for row in range(64)
    ]
    tokens = sum(len(row["input_ids"]) for row in rows)
    for batches in (tenths, [rows], [joined]):
        assert sum(int((collate(batch)["input_ids"] != 0).sum()) for batch in batches) == tokens
    contenders = {
        "fastcollate": lambda: [collate(tenth) for tenth in tenths],
        "10× the rows": partial(collate, rows),
        "10× the length": partial(collate, joined),
        "one medium batch": partial(collate, tenths[0]),
    }
    race(f"{name}, ten medium batches", contenders)


@pytest.mark.parametrize("container", ["lists", "int32 arrays"])
@pytest.mark.parametrize("name", COLLATORS)
def test_each_width_of_vector(race, name, container):
    collate, rows = COLLATORS[name](workloads.tokenizer()), workloads.rows("medium")
    if container != "lists":
        rows = workloads.as_arrays(rows, "int32")

    def with_vectors(is_baseline):
        _native.use_baseline(is_baseline)
        try:
            return collate(rows)
        finally:
            _native.use_baseline(False)

    widest, baseline = partial(with_vectors, False), partial(with_vectors, True)
    assert all(column.equal(baseline()[key]) for key, column in widest().items())
    race(f"{name}, medium, from {container}", {"fastcollate": widest, "baseline vectors": baseline})
