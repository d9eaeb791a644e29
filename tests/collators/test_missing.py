"""A missing value never becomes a token, whatever marks it."""

from importlib import import_module

import numpy as np
import pytest

import fastcollate as fc
from robustness.collators import NAMES, make, row_for

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")


def need(name):
    return pytest.importorskip(name)


def masked(cell):
    return np.ma.array([value or 0 for value in cell], mask=[value is None for value in cell])


def masked_tensor(cell):
    data, is_there = need("torch").tensor(masked(cell).data), ~masked(cell).mask
    return import_module("torch.masked").masked_tensor(data, need("torch").tensor(is_there))


# Each makes a cell of a list in which `None` stands for what is missing.
MARKED = {
    "masked array": masked,
    "masked tensor": masked_tensor,
    "pandas array": lambda cell: need("pandas").array(cell, "Int64"),
    "pandas series": lambda cell: need("pandas").Series(cell, dtype="Int32"),
    "pandas floats": lambda cell: need("pandas").Series(cell, dtype="Float64"),
    "Arrow array": lambda cell: need("pyarrow").array(cell),
    "Arrow chunks": lambda cell: need("pyarrow").chunked_array([cell]),
}
UNMARKED = {
    "list": list,
    "list of masked": lambda cell: list(masked(cell)),
    "list with NA": lambda cell: need("pandas").array(cell, "Int64").tolist(),
    "list with NaN": lambda cell: [np.nan if value is None else value for value in cell],
    "float array": lambda cell: np.array(cell, np.float32),
    "float tensor": lambda cell: need("torch").tensor(np.array(cell, np.float16)),
    "float series": lambda cell: need("pandas").Series(cell, dtype=float),
}


@pytest.mark.parametrize("container", MARKED | UNMARKED)
@pytest.mark.parametrize("ids", [[7, None, 9, 8], [None, 8, 9, 7]])
def test_every_collator_refuses_a_missing_id(container, ids):
    cell = (MARKED | UNMARKED)[container](ids)
    # `pad` takes any numbers, and is not told that these are ids.
    for name in (name for name in NAMES if name != "pad" or container in MARKED):
        for first in ([], [row_for(name, np.array([7, 8, 9, 6]))]):
            with pytest.raises(fc.RowError) as caught:
                make(name)([*first, row_for(name, cell)])
            assert caught.value.row == len(first), name


@pytest.mark.parametrize("container", MARKED)
@pytest.mark.parametrize("cell", [[7, None], [None, 7]])
def test_a_marked_value_is_refused_in_any_column(container, cell):
    with pytest.raises(fc.RowError, match="row 0, column 'scores': a value is missing"):
        fc.default_data_collator([{"scores": MARKED[container](cell)}], "np")


@pytest.mark.parametrize("container", MARKED | UNMARKED)
def test_a_cell_that_was_filled_in_is_read(container):
    cell = (MARKED | UNMARKED)[container]([7, 8, 9])
    assert fc.default_data_collator([{"input_ids": cell}], "np").input_ids.tolist() == [[7, 8, 9]]


@pytest.mark.parametrize("container", [*MARKED, "list with NA", "float array"])
def test_a_missing_word_id_is_a_special_token(bert, container):
    rows = [{"input_ids": [101, 7], "word_ids": (MARKED | UNMARKED)[container]([None, 3])}]
    word_ids = fc.DataCollatorWithPadding(bert)(rows, "np")["word_ids"]
    assert (word_ids.dtype, word_ids.tolist()) == (np.int64, [[-1, 3]])


def test_nan_among_scores_is_kept():
    batch = fc.default_data_collator([{"labels": np.array([0.5, np.nan])}], "np")
    np.testing.assert_array_equal(batch["labels"], [[0.5, np.nan]])
