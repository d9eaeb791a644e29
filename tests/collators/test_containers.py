"""Rows as users really have them give the values that plain lists give."""

import array
import collections
import dataclasses
import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastcollate as fc
from reference import HAS_TORCH, IS_FREE_THREADED, shared, values


def read_only(cell):
    cell = np.array(cell)
    cell.flags.writeable = False
    return cell


def unaligned(cell):
    return np.frombuffer(b"x" + np.array(cell, np.int64).tobytes(), np.int64, offset=1)


CELLS = [
    list,
    tuple,
    collections.deque,
    read_only,
    unaligned,
    lambda cell: array.array("i", cell),
    lambda cell: [np.int16(n) for n in cell],
    lambda cell: np.array(cell, object),
    lambda cell: np.repeat(cell, 2)[::2],
    lambda cell: np.array(cell[::-1])[::-1],
    *(lambda cell, d=d: np.array(cell, d) for d in ["u1", "i1", "u2", ">i4", "u8", "f2", ">f8"]),
]
WRAPPED = [lambda cell: [cell], lambda cell: np.array([cell])]
if HAS_TORCH:
    import torch

    CELLS += [
        torch.tensor,
        lambda cell: torch.tensor(cell).bfloat16(),
        lambda cell: list(torch.tensor(cell)),
    ]
    WRAPPED.append(lambda cell: torch.tensor([cell]))

MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType]


def collators(tokenizer):
    np_ = {"return_tensors": "np"}
    return [
        fc.DataCollatorWithPadding(tokenizer, **np_),
        fc.DataCollatorForTokenClassification(tokenizer, **np_),
        fc.DataCollatorForSeq2Seq(tokenizer, **np_),
        fc.DataCollatorForLanguageModeling(tokenizer, mlm=False, keep_labels=True, **np_),
        fc.DataCollatorForLanguageModeling(tokenizer, seed=0, per_example=True, **np_),
        fc.DataCollatorWithFlattening(**np_),
    ]


@given(st.data(), st.sampled_from(["left", "right"]))
def test_any_mix_of_containers_gives_the_values_of_lists(data, side):
    plain, mixed = [], []
    for length in data.draw(st.lists(st.integers(1, 40), min_size=1, max_size=4)):
        ids = data.draw(st.lists(st.integers(1, 99), min_size=length, max_size=length))
        plain.append({"input_ids": ids, "attention_mask": [1] * length, "labels": ids[::-1]})
        kinds = st.sampled_from(data.draw(st.sampled_from([CELLS, CELLS, WRAPPED])))
        row = {name: data.draw(kinds)(cell) for name, cell in plain[-1].items()}
        mixed.append(data.draw(st.sampled_from(MAPPINGS))(row))
    for collator in collators(shared("bert", side)):
        expected = collator(plain)
        # Float labels of one length may be scores, which are stacked.
        if not (type(collator) is fc.DataCollatorWithPadding and len(plain) == 1):
            assert values(collator(mixed)) == values(expected)


@given(
    st.lists(
        st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-(2**31), 2**31), max_size=70),
        min_size=1,
    )
)
def test_every_integer_is_read_exactly(rows):
    width = max(map(len, rows))
    assert fc.pad(rows, 7).tolist() == [row + [7] * (width - len(row)) for row in rows]


@pytest.mark.parametrize("odd", [0, -1, 2**30, -(2**30), 2**40, True, 0.5, np.int8(3)])
def test_one_odd_value_is_seen_anywhere_in_a_run_of_equal_ones(odd):
    for at in range(50):
        row = [1] * 50
        row[at] = odd
        assert fc.pad([row]).tolist() == [row]


def test_integers_are_read_from_memory_wherever_the_gil_guards_them():
    assert fc._native.READS_INTEGERS_DIRECTLY is not IS_FREE_THREADED


def test_slices_of_a_uint16_memmap_are_widened_for_their_labels(gpt2, tmp_path):
    np.array([50_000, 7, 8, 9, 65_535], np.uint16).tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "r")
    batch = fc.DataCollatorForLanguageModeling(gpt2, mlm=False, return_tensors="np")(
        [tokens[:2], tokens[2:]]
    )
    assert values(batch) == {
        "input_ids": [[50_000, 7, 50_256], [8, 9, 65_535]],
        "labels": [[50_000, 7, -100], [8, 9, 65_535]],
    }


def test_small_signed_bare_rows_keep_their_dtype_only_if_every_token_fits(bert):
    collator = fc.DataCollatorForLanguageModeling(bert, return_tensors="np")
    assert collator([np.array([5, 6], np.int16)])["input_ids"].dtype == np.int16
    assert collator([np.array([5, 6], np.int8)])["input_ids"].dtype == np.int64


def test_tuples_are_named_by_columns(bert):
    collator = fc.DataCollatorWithPadding(bert, return_tensors="np", columns=("input_ids", "label"))
    assert values(collator([([5, 6], 1), ([7], 0)])) == {
        "input_ids": [[5, 6], [7, 0]],
        "attention_mask": [[1, 1], [1, 0]],
        "labels": [1, 0],
    }


def test_objects_of_every_kind_are_rows():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        x: int

    rows = [Slotted(1), collections.namedtuple("Named", "x")(2), types.SimpleNamespace(x=3)]
    assert values(fc.default_data_collator(iter(rows), "np")) == {"x": [1, 2, 3]}


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, collections.UserDict, "encoding"])
def test_a_mappings_own_getitem_and_keys_are_honoured(bert, base):
    base = type(bert("")) if base == "encoding" else base

    class Shifted(base):
        def __getitem__(self, key):
            return [token + 1 for token in super().__getitem__(key)]

    class Narrowed(base):
        def keys(self):
            return ["input_ids"]

    plain = {"input_ids": [7, 8]}
    rows = [base(plain), Shifted(plain), Narrowed(plain | {"x": 1}), base(plain)]
    batch = fc.DataCollatorWithPadding(bert)(rows, "np")
    assert batch["input_ids"].tolist() == [[7, 8], [8, 9], [7, 8], [7, 8]]


def test_a_batch_encoding_is_read_without_running_its_methods(bert):
    rows, called = [bert("one two"), bert("three")], []
    collator = fc.DataCollatorForSeq2Seq(bert, return_tensors="np")
    expected = values(collator([dict(row) for row in rows]))
    sys.setprofile(lambda frame, *_: called.append(frame.f_locals.get("self")))
    try:
        batch = collator(rows)
    finally:
        sys.setprofile(None)
    assert values(batch) == expected
    assert not any(owner is rows[1] for owner in called)


def test_a_data_frames_rows_are_read_by_name(bert):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"input_ids": [[5, 6], [7]], "label": [1, 0]})
    collator = fc.DataCollatorWithPadding(bert, return_tensors="np")
    assert values(collator([frame.iloc[0], frame.iloc[1]])) == {
        "input_ids": [[5, 6], [7, 0]],
        "attention_mask": [[1, 1], [1, 0]],
        "labels": [1, 0],
    }
    assert collator([pd.Series([5, 6], index=[3, 4])])["input_ids"].tolist() == [[5, 6]]
    with pytest.raises(fc.RowError, match="row 0: two of its fields have one name"):
        collator([pd.Series([[5], [6]], index=["input_ids"] * 2)])


def test_a_row_with_defaults_is_not_filled_in():
    rows = [{"x": 1, "y": 2}, collections.defaultdict(int, x=3)]
    with pytest.raises(ValueError, match="row 1, column 'y': missing"):
        fc.default_data_collator(rows, "np")
    assert rows[1] == {"x": 3}


def test_default_and_multiple_choice_keep_an_axis_of_one(bert):
    rows = [{"input_ids": np.array([[5, 6]]), "label": 0}] * 2
    assert fc.default_data_collator(rows, "np")["input_ids"].shape == (2, 1, 2)
    assert fc.DataCollatorForMultipleChoice(bert)(rows, "np")["input_ids"].shape == (2, 1, 2)


def test_a_tokenizers_own_tensors_lose_their_batch_axis(bert):
    texts = ["one two three", "four"]
    rows = [bert(text, return_tensors="np", return_offsets_mapping=True) for text in texts]
    expected = bert(texts, padding=True, return_offsets_mapping=True, return_tensors="np")
    assert values(fc.DataCollatorWithPadding(bert)(rows, "np")) == values(expected)


def test_rows_from_any_framework_are_read(bert, framework):
    given = fc.default_data_collator([{"x": [5, 6, 7]}], framework)["x"][0]
    batch = fc.DataCollatorWithPadding(bert)([{"input_ids": given}, {"input_ids": given[:1]}], "np")
    assert batch["input_ids"].tolist() == [[5, 6, 7], [5, 0, 0]]
