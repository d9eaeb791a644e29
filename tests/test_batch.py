import copy
import pickle

import numpy as np
import pytest

import fastcollate as fc
from reference import values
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
