"""Arrow read in place gives the batches that its rows give."""

import copy
import operator
import pickle

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate.arrow import arrow_source
from reference import HAS_TORCH, assert_same, needs_torch, shared, values
from tiny import TOKENIZER

pa = pytest.importorskip("pyarrow")
datasets = pytest.importorskip("datasets")


def rows(count=12):
    return [
        {
            "input_ids": list(range(2000 + n, 2001 + n + n % 5)),
            "attention_mask": [1] * (1 + n % 5),
            "labels": [n] * (1 + n % 5),
            "word_ids": [None, *range(n % 5)],
            "offset_mapping": [[n, n + 1]] * (1 + n % 5),
            "flags": [n % 2 == 0] * (1 + n % 5),
            "score": n / 4,
            "id": n,
            "text": f"row {n}",
            "meta": {"n": n},
        }
        for n in range(count)
    ]


def collators():
    bert = shared("bert", "left")
    return [
        fc.DataCollatorWithPadding(bert, pad_to_multiple_of=4),
        fc.DataCollatorForTokenClassification(bert, max_length=3, truncation=True),
        fc.DataCollatorForSeq2Seq(bert),
        fc.DataCollatorForLanguageModeling(bert, seed=0, per_example=True, mlm_probability=0.5),
        fc.DataCollatorWithFlattening(),
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:column")
@given(
    st.sampled_from([pa.list_, pa.large_list]),
    st.sampled_from([pa.int16(), pa.uint16(), pa.int32(), pa.int64()]),
    st.integers(1, 12),
    st.integers(0, 11),
)
@settings(max_examples=40)
def test_chunked_and_sliced_tables_give_the_batches_of_their_rows(lists, item, chunk, start):
    table = pa.Table.from_pylist(rows())
    table = table.set_column(0, "input_ids", table["input_ids"].cast(lists(item)))
    pairs = table["offset_mapping"].cast(lists(pa.list_(item, 2)))
    table = table.set_column(4, "offset_mapping", pairs)
    table = pa.Table.from_batches(table.to_batches(chunk)).slice(start)
    for collator in collators():
        assert_same(collator(table, "np"), collator(rows()[start:], "np"))


def test_any_producer_of_the_capsule_interface_is_read(bert):
    batch = pa.RecordBatch.from_pydict({"input_ids": [[[5], [6, 7]]], "label": [1]})

    class Producer:
        def __arrow_c_stream__(self, requested_schema=None):
            return batch.__arrow_c_stream__(requested_schema)

    for given_as in (batch, Producer()):
        assert values(fc.DataCollatorForMultipleChoice(bert)(given_as, "np"))["input_ids"] == [
            [[5, 0], [6, 7]]
        ]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[1], [2, None]], "row 1, column 'input_ids': item 1: expected a number, found None"),
        ([[1], [None, 2]], "row 1, column 'input_ids'"),
        ([[1], None], "row 1, column 'input_ids': missing or None"),
    ],
)
def test_a_null_where_a_token_should_be_names_its_row(ids, message):
    with pytest.raises(ValueError, match=message):
        fc.DataCollatorWithPadding(TOKENIZER)(pa.table({"input_ids": ids}), "np")


def test_an_error_names_the_row_of_the_dataset_too():
    data = fc.zero_copy(datasets.Dataset.from_dict({"input_ids": [[1], [2], [3, None]]}))
    with pytest.raises(ValueError, match=r"row 1, column 'input_ids'.*row 2 of the dataset"):
        fc.DataCollatorWithPadding(TOKENIZER)(data.__getitems__([0, 2]), "np")


def test_offsets_out_of_order_are_refused():
    offsets = pa.py_buffer(np.array([0, 9, 1, 2], np.int32))
    ids = pa.Array.from_buffers(
        pa.list_(pa.int32()), 3, [None, offsets], children=[pa.array([1, 2], pa.int32())]
    )
    with pytest.raises(ValueError, match="corrupt"):
        fc.DataCollatorWithPadding(TOKENIZER)(pa.table({"input_ids": ids}), "np")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Memory-mapped, in several chunks, sliced and shuffled."""
    folder = tmp_path_factory.mktemp("dataset")
    datasets.Dataset.from_list(rows(30)).save_to_disk(folder, num_shards=4)
    return datasets.load_from_disk(folder).select(range(3, 27)).shuffle(seed=0, keep_in_memory=True)


@pytest.mark.parametrize("form", [None, "numpy", *["torch"] * HAS_TORCH])
def test_zero_copy_gives_the_ordinary_batches_without_making_rows(stored, form, framework):
    data = stored if form is None else stored.remove_columns("meta").with_format(form)
    direct, numbers = fc.zero_copy(data), [5, 0, 23, 5, 17]
    assert isinstance(direct, datasets.Dataset)
    for collator in collators():
        fetched = direct.__getitems__(numbers)
        assert_same(collator(fetched, framework), collator(data.__getitems__(numbers), framework))
        assert fetched.in_place() is not None


def test_other_collators_get_ordinary_rows(stored, bert):
    data = stored.select_columns(["input_ids", "id"])
    expected = data.__getitems__([1, 2])

    def fetch():
        return fc.zero_copy(data).__getitems__([1, 2])

    collator = transformers.DataCollatorWithPadding(bert, return_tensors="np")
    assert_same(collator(fetch()), collator(expected))
    uses = [
        list,
        tuple,
        reversed,
        copy.copy,
        np.array,
        lambda r: r[::1],
        lambda r: r * 1,
        lambda r: [*r],
        lambda r: operator.add([], r),
        lambda r: pickle.loads(pickle.dumps(r)),
    ]
    for use in uses:
        assert list(use(fetch())) == list(use(expected))
    assert expected == fetch() == pa.array(fetch()).to_pylist()


def test_rows_that_were_edited_are_collated_as_edited(stored):
    fetched = fc.zero_copy(stored.select_columns("input_ids")).__getitems__([0])
    fetched[0]["input_ids"] = [42]
    assert fc.DataCollatorWithPadding(TOKENIZER)(fetched, "np")["input_ids"].tolist() == [[42]]


def test_a_transform_or_a_choice_of_columns_applies_whenever_it_is_set(stored):
    direct = fc.zero_copy(stored)
    direct.set_format(columns=["id"])
    assert list(fc.default_data_collator(direct.__getitems__([0]), "np")) == ["id"]
    direct.set_transform(lambda batch: {"double": [2 * n for n in batch["id"]]})
    assert values(fc.default_data_collator(direct.__getitems__([0]), "np")) == {
        "double": [2 * stored[0]["id"]]
    }
    assert stored.format["type"] is None


def test_lengths_follow_the_datasets_order(stored):
    source = pickle.loads(pickle.dumps(arrow_source(stored)))
    assert source.lengths("input_ids").tolist() == [len(ids) for ids in stored["input_ids"]]
    with pytest.raises(IndexError):
        source.take([24])


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_in_place(stored, method):
    from torch.utils.data import DataLoader

    collator = fc.DataCollatorWithPadding(TOKENIZER)
    direct = DataLoader(
        fc.zero_copy(stored), 8, collate_fn=collator, num_workers=1, multiprocessing_context=method
    )
    for batch, expected in zip(direct, DataLoader(stored, 8, collate_fn=collator), strict=True):
        assert_same(batch, expected)
