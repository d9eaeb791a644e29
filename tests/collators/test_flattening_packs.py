"""`DataCollatorWithFlattening` on packs: boundaries, block masks and dense batches."""

from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pytest
import transformers
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcollate import DataCollatorWithFlattening, pack_dataset, plan_packing
from reference import assert_same, values

quick = settings(max_examples=80)
document = st.lists(st.integers(1, 999), min_size=1, max_size=5)
packs_of_documents = st.lists(st.lists(document, max_size=4), min_size=1, max_size=4).filter(any)
EVERYTHING = {"return_seq_idx": True, "return_flash_attn_kwargs": True}


def flatten(rows, **options):
    return values(DataCollatorWithFlattening("np", **options)(rows))


def pack(documents, marks=("seq_lengths",), first=0):
    ids = [token for document in documents for token in document]
    columns = {
        "seq_lengths": [len(document) for document in documents],
        "position_ids": [first + at for document in documents for at in range(len(document))],
    }
    return {"input_ids": ids, "labels": [-token for token in ids]} | {n: columns[n] for n in marks}


@pytest.mark.slow
@quick
@given(
    packs_of_documents,
    st.sampled_from([["seq_lengths"], ["position_ids"], ["seq_lengths", "position_ids"]]),
    st.sampled_from([0, 2]),
    st.sampled_from([list, tuple, lambda cell: np.array(cell, ">i2")]),
)
def test_packs_give_what_transformers_gives_for_their_documents(packs, marks, first, container):
    apart = [pack([document], marks=()) for documents in packs for document in documents]
    expected = transformers.DataCollatorWithFlattening(return_tensors="np", **EVERYTHING)(apart)
    rows = [{k: container(v) for k, v in pack(one, marks, first).items()} for one in packs]
    assert_same(DataCollatorWithFlattening("np", **EVERYTHING)(rows), expected)


@quick
@given(packs_of_documents, st.sampled_from(["seq_lengths", "position_ids"]), st.data())
def test_padding_inside_a_pack_is_removed_and_moves_no_boundary(packs, mark, data):
    clean = [pack(documents, [mark]) for documents in packs]
    padded = []
    for row in clean:
        row = {name: list(cell) for name, cell in row.items()}
        row["attention_mask"] = [1] * len(row["input_ids"])
        for _ in range(data.draw(st.integers(0, 3))):
            at = data.draw(st.integers(0, len(row["input_ids"])))
            for name in row.keys() - {"seq_lengths"}:
                row[name].insert(at, 0)
        padded.append(row)
    assert flatten(padded, **EVERYTHING) == flatten(clean, **EVERYTHING)


@pytest.mark.parametrize("mark", ["seq_lengths", "position_ids"])
def test_an_arrow_table_of_packs_gives_the_batch_of_its_rows(mark):
    rows = [pack(documents, [mark]) for documents in ([[5, 6], [7]], [[8], [9]])]
    assert flatten(pa.Table.from_pylist(rows), capacity=4) == flatten(rows, capacity=4)


def test_lengths_may_count_the_padding_of_each_document():
    row = {"input_ids": [0, 7, 8, 0, 0, 0, 9], "attention_mask": [0, 1, 1, 0, 0, 0, 1]}
    assert flatten([row | {"seq_lengths": [4, 1, 2]}])["position_ids"] == [[0, 1, 0]]


def test_a_document_starts_wherever_either_column_says_so():
    row = {"input_ids": [5, 6, 7, 8], "seq_lengths": [1, 0, 3], "position_ids": [0, 1, 5, 0]}
    assert flatten([row])["position_ids"] == [[0, 0, 1, 0]]


@quick
@given(packs_of_documents, st.integers(0, 3), st.sampled_from(["causal", "bidirectional"]))
def test_a_dense_batch_has_a_line_for_each_pack(packs, spare, kind):
    rows = [pack(documents) for documents in packs]
    capacity = max(len(row["input_ids"]) for row in rows) + spare
    options = {"pad_token_id": 1000, "separator_id": -1000, "position_ids_start": 2}
    batch = flatten(
        rows, capacity=capacity, block_mask=kind, return_segment_ids=True, **options, **EVERYTHING
    )
    hidden, lengths = np.finfo(np.float32).min, []
    for line, documents in enumerate(packs):
        tokens = [
            (token, -token if at else -1000, at + 2, number)
            for number, document in enumerate(documents, 1)
            for at, token in enumerate(document)
        ]
        lengths += [*map(len, documents), capacity - len(tokens)]
        # Padding counts up as far as the longest document does, and at least once.
        last = max(2, *(len(document) for documents in packs for document in documents)) - 1
        tokens += [(1000, -100, min(at, last) + 2, 0) for at in range(capacity - len(tokens))]
        names = "input_ids", "labels", "position_ids", "segment_ids"
        assert list(zip(*(batch[name][line] for name in names), strict=True)) == tokens
        segments = np.array([token[3] for token in tokens])
        sees = segments[:, None] == segments
        expected = np.where(np.tril(sees) if kind == "causal" else sees, 0, hidden)
        assert batch["attention_mask"][line] == [expected.tolist()]
    lengths = [length for length in lengths if length]
    assert batch["cu_seq_lens_q"] == batch["cu_seq_lens_k"] == [*accumulate(lengths, initial=0)]
    assert batch["max_length_q"] == max(lengths)
    assert np.ravel(batch["seq_idx"]).tolist() == np.repeat(range(len(lengths)), lengths).tolist()


def test_rows_that_are_not_packs_fill_the_lines_in_order():
    batch = flatten([[1, 2], [], [3, 4], [5], [6, 7, 8, 9], [10]], capacity=4)
    assert batch["input_ids"] == [[1, 2, 3, 4], [5, 0, 0, 0], [6, 7, 8, 9], [10, 0, 0, 0]]
    assert batch["labels"][:2] == [[-100, 2, -100, 4], [-100] * 4]


def test_the_rows_of_a_planned_pack_make_one_line():
    lengths = np.random.default_rng(0).integers(1, 12, 50)
    collator = DataCollatorWithFlattening("np", capacity=16)
    for rows in plan_packing(lengths, 16):
        assert collator([[7] * lengths[row] for row in rows]).input_ids.shape == (1, 16)


def test_a_loss_mask_applies_on_every_line():
    rows = [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}] * 2
    batch = flatten(rows, capacity=4, loss_mask="completion_mask")
    assert batch["labels"] == [[-100, -100, 7, -100]] * 2


@pytest.mark.parametrize("dropped", ["seq_lengths", "position_ids"])
def test_class_labels_of_a_packed_dataset_stay_with_their_documents(dropped):
    ids = [[label + 10] * length for label, length in enumerate([3, 1, 2, 4, 2])]
    packed = pack_dataset(
        Dataset.from_dict({"input_ids": ids, "labels": range(5)}), 5, position_ids=True
    )
    batch = flatten(packed.remove_columns(dropped).to_list(), return_flash_attn_kwargs=True)
    documents = [batch["input_ids"][0][a:b] for a, b in pairwise(batch["cu_seq_lens_q"])]
    assert documents == [ids[label] for label in batch["labels"]]
    assert sorted(batch["labels"]) == [0, 1, 2, 3, 4]


def test_every_framework_gets_the_same_dense_batch(framework):
    collator = DataCollatorWithFlattening(capacity=4, block_mask="causal", return_segment_ids=True)
    rows = [pack([[5, 6], [7]]), pack([[8]])]
    batch, expected = collator(rows, framework), collator(rows, "np")
    for key, column in expected.items():
        assert np.asarray(batch[key]).tolist() == column.tolist()
    assert np.asarray(batch["attention_mask"]).dtype == np.float32
    assert np.asarray(batch["segment_ids"]).dtype == np.int32


@pytest.mark.parametrize(
    ("column", "good", "bad", "message"),
    [
        ("seq_lengths", [3], [1, 1], "lengths that add up to 2, for 3 input_ids"),
        ("seq_lengths", [3], [], "lengths that add up to 0"),
        ("seq_lengths", [3], [4, -1], "a length of -1"),
        ("seq_lengths", [3], [2**63 - 1, 2**63 - 1, 5], "lengths that add up to"),
        ("seq_lengths", [3], [1.5, 1.5], "1.5 is not an integer"),
        ("seq_lengths", [3], 3, "a single value, not a list of lengths"),
        ("seq_lengths", [3], None, "missing or None"),
        ("position_ids", [0, 1, 2], [0, 1], "2 values for 3 input_ids"),
    ],
)
def test_bad_boundaries_are_named(column, good, bad, message):
    rows = [{"input_ids": [7, 8, 9], column: cell} for cell in (good, bad)]
    with pytest.raises(ValueError, match=f"row 1, column '{column}': {message}"):
        flatten(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 2}, "row 1, column 'input_ids': 3 values, more than capacity=2"),
        ({"capacity": 0}, "capacity must be an integer of at least 1"),
        ({"capacity": 10**30}, "more than 2147483647 elements"),
        ({"capacity": 50_000, "block_mask": "causal"}, "a block mask of shape .* smaller capacity"),
        ({"capacity": 8, "pad_token_id": None}, "pad_token_id is None"),
        ({"capacity": 8, "pad_token_id": 0.5}, "the pad value 0.5"),
        ({"block_mask": True}, "block_mask must be 'causal', 'bidirectional' or None"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        flatten([[6], [7, 8, 9]], **options)
