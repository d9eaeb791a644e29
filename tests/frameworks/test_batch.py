import copy
import pickle
from collections import UserDict

import numpy as np
import pytest

import fastcollate as fc
from reference import assert_same, values
from tiny import TOKENIZER

ROWS = [
    {"input_ids": [7, 8], "label": 0.5, "text": "a"},
    {"input_ids": [9], "label": 1, "text": "b"},
]


def test_a_batch_is_a_dict_with_attributes():
    batch = fc.DataCollatorWithPadding(TOKENIZER)(ROWS, "np")
    assert isinstance(batch, dict)
    assert batch.text == batch.data["text"] == ["a", "b"]
    assert not hasattr(batch, "pixel_values")
    batch.data = {"x": 1}
    assert batch == {"x": 1}


@pytest.mark.parametrize(
    "rebuild",
    [copy.copy, copy.deepcopy, lambda b: type(b)(dict(b)), lambda b: pickle.loads(pickle.dumps(b))],
)
def test_a_batch_survives_being_rebuilt(rebuild, framework):
    batch = fc.DataCollatorWithPadding(TOKENIZER)(ROWS, framework)
    assert type(rebuild(batch)) is fc.Batch
    assert values(rebuild(batch)) == values(batch)


def test_a_view_of_a_batch_stays_valid_however_many_follow(framework):
    collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors=framework)
    kept = []
    for number in range(300):
        column = collator([[number] * 50] * 4)["input_ids"]
        if number % 3 == 0:
            kept.append((number, np.asarray(column)[1:]))
    assert all((view == number).all() for number, view in kept)


def test_every_column_has_its_own_aligned_writable_memory():
    batch = fc.DataCollatorWithFlattening("np", return_flash_attn_kwargs=True, return_seq_idx=True)(
        ROWS
    )
    arrays = [column for column in batch.values() if isinstance(column, np.ndarray)]
    assert len({array.ctypes.data for array in arrays}) == len(arrays) == 6
    for array in arrays:
        assert array.ctypes.data % 64 == 0
        assert array.flags.c_contiguous
        assert array.flags.writeable


@pytest.mark.parametrize("kind", [dict, UserDict, fc.Batch])
def test_a_union_stays_a_batch(kind):
    batch, other = fc.Batch(a=1, b=2), kind(b=3, c=4)
    assert (batch | other).c == 4
    assert list((batch | other).items()) == [("a", 1), ("b", 3), ("c", 4)]
    assert ({"b": 3, "c": 4} | batch).b == 2
    assert batch == {"a": 1, "b": 2}
    same = batch
    same |= other
    assert (same is batch, batch.b) == (True, 3)
    with pytest.raises(TypeError):
        batch | 1


@pytest.mark.parametrize("adds_axis", [False, True])
def test_conversion_gives_what_a_batch_encoding_gives(framework, adds_axis):
    transformers = pytest.importorskip("transformers")
    columns = {"ids": [[7, 8], [9, 0]], "score": [0.5, 1.0], "keep": [True, False]}
    columns |= {"arrays": [np.arange(2)] * 2, "array": np.arange(2)}
    batch, kind = fc.Batch(columns), transformers.TensorType(framework)
    assert batch.convert_to_tensors() == columns
    assert batch.convert_to_tensors(kind, adds_axis) is batch
    theirs = transformers.BatchEncoding(columns)
    if framework == "jax":  # transformers would need Flax.
        assert values(batch) == values(theirs.convert_to_tensors("np", adds_axis))
        assert all(type(column).__module__.startswith("jax") for column in batch.values())
    else:
        assert_same(batch, theirs.convert_to_tensors(kind, adds_axis))


def test_conversion_names_the_frameworks_that_it_knows():
    batch = fc.Batch(ids=[7])
    with pytest.raises(ValueError, match="must be 'pt', 'np', 'tf' or 'jax', not 'numpy'"):
        batch.convert_to_tensors("numpy")
    assert batch.convert_to_tensors("np").ids.shape == (1,)


def test_conversion_keeps_text_and_reaches_nested_batches(framework):
    batch = fc.Batch(text=["a"], none=None, empty=[[]], query=fc.Batch(ids=[[7]]))
    batch.convert_to_tensors(framework)
    assert (len(batch.text), batch.none, tuple(batch.query.ids.shape)) == (1, None, (1, 1))
    assert np.asarray(batch.empty).dtype.kind == "i"


def test_a_ragged_column_is_converted_once_it_is_padded(framework):
    batch = fc.Batch(first=[1, 2], ids=[[7, 8], [9]])
    if framework == "np":
        assert [row.tolist() for row in batch.copy().convert_to_tensors("np").ids] == batch.ids
    else:
        with pytest.raises(fc.RowError, match=r"(?s)column 'ids'.*fastcollate\.pad"):
            batch.convert_to_tensors(framework)
    assert type(batch.first) is list
    batch["ids"] = fc.pad(batch.ids)
    assert np.asarray(batch.convert_to_tensors(framework).ids).tolist() == [[7, 8], [9, 0]]
