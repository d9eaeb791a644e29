"""The shortcut for the usual batch gives what the general rules give, or leaves it to them."""

import pathlib
import types
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import _native
from reference import HAS_TORCH, needs_torch, shared

PER_TOKEN = ["token_type_ids", "attention_mask", "special_tokens_mask", "labels"]
INTEGERS = st.sampled_from([0, 1, 1, 1, 7, 30_000, -100])
ODD = st.sampled_from([True, 0.5, None, "a", 2**30, 2**31, -(2**40), 2**63, np.int8(3), [1]])
CONTAINERS = [list, tuple, np.array, lambda cell: np.array(cell, np.int16)]
NUMBERS = [int, int, np.int64, np.int32]
if HAS_TORCH:
    import torch

    CONTAINERS += [torch.tensor, lambda cell: torch.tensor(cell, dtype=torch.int32)]
    NUMBERS.append(torch.tensor)
OPTIONS = [
    {},
    {"pad_to_multiple_of": 8},
    {"pad_to_buckets": (16, 32)},
    {"padding": False},
    {"padding": "max_length", "max_length": 24},
    {"max_length": 20, "truncation": True},
    {"pad_values": {"attention_mask": 1}},
]


def tokenizer(side="right", pad=5, names=("input_ids", "attention_mask")):
    return types.SimpleNamespace(
        pad_token_id=pad, pad_token_type_id=3, padding_side=side, model_input_names=names
    )


def takes_the_shortcut(collator, rows):
    return _native.pad_usual(rows, collator._layout(), "np", np.asarray, fc.Batch) is not None


def outcome(collator, rows):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            batch = collator(rows)
        except ValueError as error:
            return str(error)
    columns = {name: np.asarray(column) for name, column in batch.items()}
    return type(batch), [(name, c.dtype, c.shape, c.tolist()) for name, c in columns.items()]


@st.composite
def batches(draw, per_token=PER_TOKEN, labels=(None, None, "label", "labels")):
    """A usual batch, and in half of the cases one flaw in it."""
    names = draw(st.permutations(["input_ids", *draw(st.sets(st.sampled_from(per_token)))]))
    container = draw(st.sampled_from(CONTAINERS))
    number = draw(st.sampled_from(NUMBERS))
    label = draw(st.sampled_from(labels))
    rows = []
    for length in draw(st.lists(st.sampled_from([1, 2, 15, 16, 17, 35]), min_size=1, max_size=3)):
        cells = st.lists(INTEGERS, min_size=length, max_size=length)
        rows.append({name: container(draw(cells)) for name in names})
        if label:
            rows[-1][label] = number(draw(INTEGERS))
    row = draw(st.sampled_from(rows))
    name = draw(st.sampled_from(sorted(row)))
    cell = np.atleast_1d(row[name]).tolist()
    match draw(st.integers(0, 15)):
        case 0:
            del row[name]
        case 1:
            row[name] = draw(ODD)
        case 2:
            cell[draw(st.integers(0, len(cell) - 1))] = draw(ODD)
            row[name] = cell
        case 3:
            row[name] = container(cell[:-1])
        case 4:
            row[name] = container([*cell, 1])
        case 5:
            row[name] = np.array(cell).astype(draw(st.sampled_from(["?", "u8", "i1", ">i4", "f4"])))
        case 6:
            row[name] = container([cell])
        case 7:
            row[draw(st.sampled_from(["label", "label_ids", "other"]))] = row.pop(name)
    return rows


@settings(max_examples=300)
@given(
    rows=batches(),
    options=st.sampled_from(OPTIONS),
    side=st.sampled_from(["left", "right"]),
    pad=st.sampled_from([5, 5, 5, None, 2**31]),
    names=st.sampled_from([("input_ids", "attention_mask"), ("input_ids",)]),
)
def test_a_list_of_rows_gives_what_a_tuple_of_them_gives(
    framework, rows, options, side, pad, names
):
    options = options | {"return_tensors": framework}
    collator = fc.DataCollatorWithPadding(tokenizer(side, pad, names), **options)
    assert outcome(collator, rows) == outcome(collator, tuple(rows))


@settings(max_examples=150)
@given(batches(PER_TOKEN[:-1], [None]), st.sampled_from(["left", "right"]), st.booleans())
def test_an_objective_starts_from_the_same_batch_either_way(framework, rows, side, mlm):
    def outcome_with(pad_values):
        options = {"seed": 0, "pad_values": pad_values, "return_tensors": framework}
        collator = fc.DataCollatorForLanguageModeling(shared("bert", side), mlm, **options)
        return outcome(collator, rows)

    # The shortcut is not taken with pad values, even if they name no column.
    assert outcome_with(None) == outcome_with({})


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("options", OPTIONS[:3] + OPTIONS[4:6])
def test_a_tokenizers_rows_take_the_shortcut(container, options):
    rows = [{"input_ids": container([7] * n), "label": n} for n in (1, 20)]
    assert takes_the_shortcut(fc.DataCollatorWithPadding(tokenizer(), **options), rows)


def test_a_key_that_only_prints_as_label_is_kept():
    key = pathlib.PurePath("label")
    collator = fc.DataCollatorWithPadding(tokenizer(), return_tensors="np")
    assert list(collator([{key: 1, "input_ids": [7]}])) == [key, "input_ids", "attention_mask"]


def test_rows_may_have_their_keys_in_any_order_and_as_other_objects():
    mask = "".join(["attention", "_mask"])
    rows = [{"input_ids": [7, 8], "attention_mask": [1, 0]}, {mask: [1], "input_ids": [9]}]
    collator = fc.DataCollatorWithPadding(tokenizer(), return_tensors="np")
    assert takes_the_shortcut(collator, rows)
    assert collator(rows).input_ids.tolist() == [[7, 8], [9, 5]]
    assert collator(rows).attention_mask.tolist() == [[1, 0], [1, 0]]


@needs_torch
def test_tensors_whose_memory_is_not_their_values_are_left_to_torch():
    class Doubled(torch.Tensor):
        def numpy(self):
            return 2 * super().numpy()

    collator = fc.DataCollatorWithPadding(tokenizer(), return_tensors="np")
    for cell, expected in [
        (torch.arange(9)[3:6], [3, 4, 5]),
        (torch.arange(6)[::2], [0, 2, 4]),
        (torch.tensor([4]).expand(3), [4, 4, 4]),
        (torch.tensor([1, 0, 2]).to_sparse(), [1, 0, 2]),
        (torch.tensor([1, 2, 3]).as_subclass(Doubled), [2, 4, 6]),
        (torch.tensor([1j, 2j, 3j]).conj().imag, [-1, -2, -3]),
    ]:
        for rows in ([cell, torch.tensor([7])], [torch.tensor([7]), cell]):
            batch = collator([{"input_ids": row} for row in rows])
            assert sorted(batch.input_ids.tolist()) == sorted([expected, [7, 5, 5]])
