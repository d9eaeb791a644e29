"""The shortcut for the usual batch gives what the general rules give, or leaves it to them."""

import types
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import _native

PER_TOKEN = ["token_type_ids", "attention_mask", "special_tokens_mask", "labels"]
INTEGERS = st.sampled_from([0, 1, 1, 1, 7, 30_000, -100])
ODD = st.sampled_from([True, 0.5, None, "a", 2**30, 2**31, -(2**40), 2**63, np.int8(3), [1]])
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
def batches(draw):
    """A usual batch, and in half of the cases one flaw in it."""
    names = draw(st.permutations(["input_ids", *draw(st.sets(st.sampled_from(PER_TOKEN)))]))
    container = draw(st.sampled_from([list, tuple, np.array, lambda c: np.array(c, np.int16)]))
    label = draw(st.sampled_from([None, None, "label", "labels"]))
    rows = []
    for length in draw(st.lists(st.sampled_from([1, 2, 15, 16, 17, 35]), min_size=1, max_size=3)):
        cells = st.lists(INTEGERS, min_size=length, max_size=length)
        rows.append({name: container(draw(cells)) for name in names})
        if label:
            rows[-1][label] = draw(INTEGERS)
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


@pytest.mark.parametrize("container", [list, tuple, np.array, np.uint16])
@pytest.mark.parametrize("options", OPTIONS[:3] + OPTIONS[4:6])
def test_a_tokenizers_rows_take_the_shortcut(container, options):
    rows = [{"input_ids": container([7] * n), "label": n} for n in (1, 20)]
    assert takes_the_shortcut(fc.DataCollatorWithPadding(tokenizer(), **options), rows)


def test_rows_may_have_their_keys_in_any_order_and_as_other_objects():
    mask = "".join(["attention", "_mask"])
    rows = [{"input_ids": [7, 8], "attention_mask": [1, 0]}, {mask: [1], "input_ids": [9]}]
    collator = fc.DataCollatorWithPadding(tokenizer(), return_tensors="np")
    assert takes_the_shortcut(collator, rows)
    assert collator(rows).input_ids.tolist() == [[7, 8], [9, 5]]
    assert collator(rows).attention_mask.tolist() == [[1, 0], [1, 0]]
