import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcollate.trl import (
    DataCollatorForLanguageModeling,
    DataCollatorForPreference,
    DataCollatorForReward,
)
from reference import assert_same, values

THEIRS = {
    DataCollatorForLanguageModeling: ("sft_trainer", "DataCollatorForLanguageModeling"),
    DataCollatorForPreference: ("dpo_trainer", "DataCollatorForPreference"),
    DataCollatorForReward: ("reward_trainer", "DataCollatorForPreference"),
}
ROWS = {
    DataCollatorForLanguageModeling: [
        {"input_ids": [5, 6, 7], "seq_lengths": [1, 2]},
        {"input_ids": [8], "seq_lengths": [1]},
    ],
    DataCollatorForPreference: [
        {"prompt_ids": [1, 2], "chosen_ids": [3, 4], "rejected_ids": [5, 6]},
        {"prompt_ids": [7], "chosen_ids": [8], "rejected_ids": [9, 10]},
    ],
    DataCollatorForReward: [
        {"chosen_ids": [3, 4], "rejected_ids": [5]},
        {"chosen_ids": [8], "rejected_ids": [9, 10, 11]},
    ],
}
quick = settings(max_examples=100)
tokens = st.lists(st.integers(0, 70_000), min_size=1, max_size=7)
multiples = st.none() | st.integers(1, 9)
scores = st.floats(-1e3, 1e3)


def class_of_trl(kind):
    module, name = THEIRS[kind]
    return getattr(pytest.importorskip(f"trl.trainer.{module}"), name)


def assert_as_in_trl(kind, rows, *arguments):
    expected = class_of_trl(kind)(*arguments)(rows)
    assert_same(kind(*arguments)(rows), expected)


def only(rows, names):
    return [{name: row[name] for name in names} for row in rows]


@pytest.mark.parametrize("kind", THEIRS)
def test_the_arguments_are_those_of_trl(kind):
    theirs, ours = (dataclasses.fields(one) for one in (class_of_trl(kind), kind))
    assert [(f.name, f.default) for f in ours] == [(f.name, f.default) for f in theirs]


@quick
@given(
    st.lists(st.lists(tokens, min_size=1, max_size=6), min_size=1, max_size=5),
    st.sets(st.sampled_from(["labels", "seq_lengths", "attention_mask", "text"])),
    st.tuples(st.integers(0, 9), st.booleans(), st.booleans(), multiples),
)
def test_language_modeling_batches_are_those_of_trl(packs, columns, arguments):
    rows = []
    for documents in packs:
        ids = [token for document in documents for token in document]
        labels = [token + 1 if token % 3 else -100 for token in ids]
        rows.append({"input_ids": ids, "labels": labels, "attention_mask": [1] * len(ids)})
        rows[-1] |= {"seq_lengths": list(map(len, documents)), "text": "words"}
    rows = only(rows, ["input_ids", *sorted(columns)])
    assert_as_in_trl(DataCollatorForLanguageModeling, rows, *arguments)


def pairs(*score_names):
    ids = dict.fromkeys(["prompt_ids", "chosen_ids", "rejected_ids"], tokens)
    row = st.fixed_dictionaries(ids | dict.fromkeys(score_names, scores))
    kept = st.sets(st.sampled_from(score_names)).map(lambda names: [*ids, *sorted(names)])
    return st.builds(only, st.lists(row, min_size=1, max_size=5), kept)


@quick
@given(
    pairs("ref_chosen_logps", "ref_rejected_logps"),
    st.none() | st.integers(1, 15),
    st.sampled_from(["keep_start", "keep_end"]),
    multiples,
)
def test_preference_batches_are_those_of_trl(rows, max_length, mode, multiple):
    assert_as_in_trl(DataCollatorForPreference, rows, 3, max_length, mode, multiple)


@quick
@given(pairs("margin"), multiples)
def test_reward_batches_are_those_of_trl(rows, multiple):
    assert_as_in_trl(DataCollatorForReward, rows, 3, multiple)


def test_empty_sequences_and_whole_margins_are_treated_as_in_trl():
    rows = [{"input_ids": [5, 6]}, {"input_ids": []}]
    assert_as_in_trl(DataCollatorForLanguageModeling, rows, 0, False, True)
    rows = [
        {"prompt_ids": [], "chosen_ids": [5], "rejected_ids": [6], "margin": 1},
        {"prompt_ids": [7], "chosen_ids": [8, 9], "rejected_ids": [], "margin": 2},
    ]
    assert_as_in_trl(DataCollatorForPreference, rows, 0)
    assert_as_in_trl(DataCollatorForReward, rows, 0)


CONTAINERS = {
    "tuple": tuple,
    "uint16": lambda cell: np.array(cell, np.uint16),
    "big-endian and strided": lambda cell: np.repeat(np.array(cell, ">i4"), 2)[::2],
    "float": lambda cell: np.array(cell, float),
    "shape (1, n)": lambda cell: np.array([cell]),
    "tensor": lambda cell: pytest.importorskip("torch").tensor(cell),
}


@pytest.mark.parametrize("kind", THEIRS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_gives_the_batch_of_values(kind, container):
    collator, rows = kind(0, return_tensors="np"), ROWS[kind]
    others = [{name: CONTAINERS[container](cell) for name, cell in row.items()} for row in rows]
    assert_same(collator(others), collator(rows))
    assert_same(collator([rows[0], others[1]]), collator(rows))


@pytest.mark.parametrize("kind", THEIRS)
def test_an_arrow_table_gives_the_batch_of_its_rows(kind):
    rows = [row | {"margin": 0.25, "ref_chosen_logps": -1.5} for row in ROWS[kind]]
    collator = kind(0, return_tensors="np")
    assert_same(collator(pa.Table.from_pylist(rows * 2).slice(2)), collator(rows))


@pytest.mark.parametrize("kind", THEIRS)
@pytest.mark.parametrize(("name", "module"), [("tf", "tensorflow"), ("jax", "jax")])
def test_other_frameworks_get_the_same_values(kind, name, module):
    pytest.importorskip(module)
    assert values(kind(0, return_tensors=name)(ROWS[kind])) == values(kind(0)(ROWS[kind], "np"))


def test_a_prompt_and_an_answer_that_are_arrays_are_joined_not_added():
    row = {"prompt_ids": [1, 2], "chosen_ids": [3, 4], "rejected_ids": [5]}
    batch = DataCollatorForPreference(0)([{k: np.array(v) for k, v in row.items()}], "np")
    assert batch.input_ids.tolist() == [[1, 2, 3, 4], [1, 2, 5, 0]]


def test_padding_that_came_with_a_row_is_not_trained_on():
    rows = [{"input_ids": [9, 5, 6], "attention_mask": [0, 1, 1]}]
    assert values(DataCollatorForLanguageModeling(9, pad_to_multiple_of=3)(rows, "np")) == {
        "input_ids": [[5, 6, 9]],
        "labels": [[5, 6, -100]],
        "attention_mask": [[1, 1, 0]],
    }


def test_positions_that_restart_mark_a_pack_as_its_lengths_do():
    collator = DataCollatorForLanguageModeling(0, return_tensors="np")
    rows = [
        {"input_ids": [5, 6, 7], "position_ids": [0, 0, 1]},
        {"input_ids": [8], "position_ids": [0]},
    ]
    assert_same(collator(rows), collator(ROWS[DataCollatorForLanguageModeling]))


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_a_mask_without_labels_is_refused(mask):
    collator, row = DataCollatorForLanguageModeling(0), {"input_ids": [5, 6], mask: [0, 1]}
    with pytest.raises(ValueError, match=f"column '{mask}': the rows have this mask but no 'lab"):
        collator([row], "np")
    assert collator([row | {"labels": [-100, 6]}], "np").labels.tolist() == [[-100, 6]]


@pytest.mark.parametrize(
    ("kind", "column", "cell", "message"),
    [
        (DataCollatorForLanguageModeling, "input_ids", [0.5], "0.5 is not a whole number"),
        (DataCollatorForLanguageModeling, "seq_lengths", [2], "lengths that add up to 2"),
        (DataCollatorForPreference, "prompt_ids", None, "missing or None"),
        (DataCollatorForPreference, "chosen_ids", "yes", "expected numbers"),
        (DataCollatorForPreference, "rejected_ids", [1, 0.5], "0.5 is not a whole number"),
        (DataCollatorForReward, "chosen_ids", 7, "a single value"),
        (DataCollatorForReward, "rejected_ids", [1, [2]], "item 1: expected a number"),
    ],
)
def test_a_bad_cell_is_named(kind, column, cell, message):
    first, second = ROWS[kind]
    with pytest.raises(ValueError, match=f"row 1, column '{column}': {message}"):
        kind(0)([first, second | {column: cell}], "np")


def test_labels_of_another_length_are_refused():
    with pytest.raises(ValueError, match="row 0, column 'labels': 1 values for 2 input_ids"):
        DataCollatorForLanguageModeling(0)([{"input_ids": [5, 6], "labels": [6]}], "np")


def test_a_margin_in_some_rows_only_is_refused():
    first, second = ROWS[DataCollatorForReward]
    with pytest.raises(ValueError, match="row 0, column 'margin': missing or None, but row 1"):
        DataCollatorForReward(0)([first, second | {"margin": 0.5}], "np")


@pytest.mark.parametrize("kind", THEIRS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_token_id": None}, "pad_token_id is None"),
        ({"pad_token_id": "<pad>"}, "pad_token_id must be a number"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of must be an integer of at least 1"),
        ({"pad_to_multiple_of": 2**70}, "more than 2147483647 elements"),
    ],
)
def test_a_bad_option_is_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**{"pad_token_id": 0} | options)(ROWS[kind], "np")


@pytest.mark.parametrize("kind", THEIRS)
def test_a_batch_without_a_token_is_refused(kind):
    with pytest.raises(ValueError, match="every row of the batch is empty"):
        kind(0)([dict.fromkeys(ROWS[kind][0], ())], "np")


def test_an_unknown_truncation_mode_is_refused():
    with pytest.raises(ValueError, match="truncation_mode must be 'keep_start' or 'keep_end'"):
        DataCollatorForPreference(0, 4, "middle")(ROWS[DataCollatorForPreference], "np")


@pytest.mark.parametrize("kind", THEIRS)
def test_fields_are_live_and_survive_pickling(kind):
    collator = kind(0, return_tensors="np")
    collator(ROWS[kind])
    collator.pad_token_id, collator.pad_to_multiple_of = 99, 8
    for one in (collator, pickle.loads(pickle.dumps(collator))):
        assert set(one(ROWS[kind]).input_ids[:, 7]) == {99}


def test_the_module_imports_no_framework():
    code = "import sys, fastcollate.trl; print({'trl', 'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("options", [{}, {"max_length": 9}, {"pad_to_multiple_of": 8}])
@pytest.mark.parametrize("optional", [(), ("KL_completion_ids", "ref_logps", "ref_KL_logps")])
@pytest.mark.filterwarnings("ignore:truncation has left")
def test_unpaired_rows_give_trls_batch(options, optional):
    kto = pytest.importorskip("trl.trainer.kto_trainer")
    from fastcollate.trl import DataCollatorForUnpairedPreference

    rng = np.random.default_rng(0)

    def cell(name):
        return rng.integers(1, 99, rng.integers(1, 12)).tolist() if "_ids" in name else rng.normal()

    for _ in range(20):
        names = ("prompt_ids", "completion_ids", *optional)
        rows = [
            {name: cell(name) for name in names} | {"label": n % 3 > 0}
            for n in range(rng.integers(1, 6))
        ]
        found = DataCollatorForUnpairedPreference(0, **options)(rows)
        expected = kto.DataCollatorForUnpairedPreference(0, **options)(rows)
        assert list(found) == list(expected)
        for name, column in expected.items():
            np.testing.assert_array_equal(found[name].numpy(), column.numpy(), strict=True)


def test_unpaired_rows_need_a_label():
    from fastcollate.trl import DataCollatorForUnpairedPreference

    row, collator = {"prompt_ids": [5], "completion_ids": [6]}, DataCollatorForUnpairedPreference(0)
    with pytest.raises(ValueError, match="give each row True if"):
        collator([row], "np")
    assert collator([row | {"label": False}], "np").label.tolist() == [False]
