"""The fast path gives what the general path gives, or falls back to it."""

import pathlib
import types
import warnings
from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import _native
from reference import HAS_TORCH, INSTALLED, needs_torch, shared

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


def outcome(collator, rows, is_allowed=True):
    """The batch or the error, with the warnings; and whether the fast path made the batch."""
    place, taken = _native.place, []

    def watched(rows, options, *rest):
        # The fast path is not taken with pad values, even if they name no column.
        if not is_allowed and options.pad_values is None:
            options = options._replace(pad_values={})
        placed = place(rows, options, *rest)
        taken.append(placed.took_fast_path)
        return placed

    with mock.patch.object(_native, "place", watched), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            batch = collator(rows)
        except ValueError as error:
            return str(error), False
    columns = {name: np.asarray(column) for name, column in batch.items()}
    found = [(name, c.dtype, c.shape, c.tolist()) for name, c in columns.items()]
    said = [str(one.message) for one in said if one.category is fc.BatchWarning]
    return (type(batch), found, said), taken == [True]


def takes_the_fast_path(collator, rows):
    return outcome(collator, rows)[1]


def compare_both_ways(cases):
    """`cases` draws rows and `make(framework)`, which makes a collator."""
    taken = dict.fromkeys(INSTALLED, 0)

    @settings(max_examples=400)
    @given(cases)
    def compare(case):
        rows, make = case
        # Drawing a case takes longer than collating it, so each one serves every framework.
        for framework in INSTALLED:
            found, is_fast = outcome(make(framework), rows)
            assert outcome(make(framework), rows, is_allowed=False) == (found, False), framework
            taken[framework] += is_fast

    compare()
    assert min(taken.values()) >= 12, taken


@st.composite
def batches(draw, per_token=PER_TOKEN, labels=(None, None, "label", "labels")):
    """A plain batch, and in half of the cases one flaw in it."""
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


SIDES = st.sampled_from(["left", "right"])
LAYOUTS = st.sampled_from([None, None, fc.Packed(), fc.Packed(capacity=40, return_seq_idx=True)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["WithPadding", "ForTokenClassification", "ForSeq2Seq"])
def test_a_padding_collator_gives_the_same_either_way(kind):
    collator = getattr(fc, f"DataCollator{kind}")

    @st.composite
    def cases(draw):
        names = draw(st.sampled_from([("input_ids", "attention_mask"), ("input_ids",)]))
        padder = tokenizer(draw(SIDES), draw(st.sampled_from([5, 5, 5, 7, None, 2**31])), names)
        options = dict(draw(st.sampled_from(OPTIONS)))
        if kind == "WithPadding":
            rows = draw(batches())
        else:
            rows, options["layout"] = draw(batches(labels=[None])), draw(LAYOUTS)
        if kind == "ForSeq2Seq" and draw(st.booleans()):
            for row, labels in zip(rows, [row.get("labels") for row in rows[::-1]], strict=True):
                row["labels"] = labels
        return rows, lambda framework: collator(padder, return_tensors=framework, **options)

    compare_both_ways(cases())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["masked", "causal", "words", "spans", "flattening", "trl"])
def test_an_objective_gives_the_same_either_way(kind):
    vocabularies = {"left": {}, "right": {}}

    @st.composite
    def cases(draw):
        side, layout = draw(SIDES), draw(LAYOUTS)
        bert, seeded = shared("bert", side), {"seed": 0, "layout": layout}
        make = {
            "masked": lambda: fc.DataCollatorForLanguageModeling(bert, **seeded),
            "causal": lambda: fc.DataCollatorForLanguageModeling(bert, False, **seeded),
            "words": lambda: fc.DataCollatorForWholeWordMask(bert, **seeded),
            "spans": lambda: fc.DataCollatorForSpanCorruption(shared("t5", side), seed=0),
            "flattening": lambda: fc.DataCollatorWithFlattening(capacity=layout and 40),
            "trl": lambda: fc.trl.DataCollatorForLanguageModeling(5, side == "left"),
        }[kind]
        names = draw(st.sampled_from([PER_TOKEN, ["special_tokens_mask"], ["labels"]]))

        def collate(framework, rows):
            # Each new collator would otherwise read the whole vocabulary again.
            vars(collator := make())["_cache"] = vocabularies[side]
            return collator(rows, framework)

        return draw(batches(names, [None])), lambda framework: partial(collate, framework)

    if kind in ("words", "spans"):
        pytest.importorskip("transformers")
    compare_both_ways(cases())


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("options", OPTIONS[:3] + OPTIONS[4:6])
def test_a_tokenizers_rows_take_the_fast_path(container, options):
    rows = [{"input_ids": container([7] * n), "label": n} for n in (1, 20)]
    options = options | {"return_tensors": "np"}
    assert takes_the_fast_path(fc.DataCollatorWithPadding(tokenizer(), **options), rows)
    rows = [{"input_ids": container([7] * n), "labels": container([1] * n)} for n in (1, 20)]
    for kind in (fc.DataCollatorForTokenClassification, fc.DataCollatorForSeq2Seq):
        assert takes_the_fast_path(kind(tokenizer(), **options), rows)
    assert takes_the_fast_path(fc.DataCollatorWithFlattening("np"), rows)


def test_a_key_that_only_prints_as_label_is_kept():
    key = pathlib.PurePath("label")
    collator = fc.DataCollatorWithPadding(tokenizer(), return_tensors="np")
    assert list(collator([{key: 1, "input_ids": [7]}])) == [key, "input_ids", "attention_mask"]


def test_rows_may_have_their_keys_in_any_order_and_as_other_objects():
    mask = "".join(["attention", "_mask"])
    rows = [{"input_ids": [7, 8], "attention_mask": [1, 0]}, {mask: [1], "input_ids": [9]}]
    collator = fc.DataCollatorWithPadding(tokenizer(), return_tensors="np")
    assert takes_the_fast_path(collator, rows)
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
