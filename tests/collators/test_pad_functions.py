import numpy as np
import pytest

from fastcollate import pad, pad_batch
from reference import load


def test_rows_are_padded_on_either_side_to_a_multiple():
    assert pad([[1, 2, 3], []], 9, multiple_of=2).tolist() == [[1, 2, 3, 9], [9, 9, 9, 9]]
    assert pad([[1, 2], [3]], side="left").tolist() == [[1, 2], [0, 3]]
    assert pad([]).shape == (0, 0)


def test_trailing_dimensions_are_kept():
    assert pad([np.ones((2, 3)), [], np.ones((1, 3))]).shape == (3, 2, 3)
    assert pad([np.ones((1, 3))] * 2).shape == (2, 1, 3)
    with pytest.raises(ValueError, match=r"row 1.*only the first axis"):
        pad([np.ones((2, 3)), np.ones((2, 4))])


def test_a_tokenizers_rows_lose_their_batch_axis():
    assert pad([np.array([[1, 2]]), np.array([[3]])]).tolist() == [[1, 2], [3, 0]]


@pytest.mark.parametrize(
    ("given", "pad_value", "expected"),
    [
        ("u2", 0, "u2"),
        ("u2", -100, "i8"),
        ("i1", 50_256, "i8"),
        ("?", 0, "?"),
        ("?", -100, "i8"),
        ("i4", 0.5, "f8"),
        ("f2", 1e9, "f4"),
    ],
)
def test_a_dtype_is_widened_only_if_the_pad_value_needs_it(given, pad_value, expected):
    padded = pad([np.ones(2, given), np.ones(1, given)], pad_value)
    assert (padded.dtype, padded.tolist()) == (np.dtype(expected), [[1, 1], [1, pad_value]])


@pytest.mark.parametrize(
    ("rows", "pad_value", "message"),
    [
        ([[1], [256]], 0, "row 1, column 'rows': 256 does not fit uint8"),
        ([np.array([-1])], 0, "row 0, column 'rows': -1 does not fit uint8"),
        ([[0.5]], 0, "0.5 is not a whole number"),
        ([[1]], -100, "the pad value -100 does not fit uint8"),
    ],
)
def test_an_explicit_dtype_is_never_widened(rows, pad_value, message):
    with pytest.raises(ValueError, match=message):
        pad(rows, pad_value, dtype=np.uint8)


def test_lists_stay_ragged_where_the_tokenizer_leaves_them_so():
    bert = load("bert")
    rows = [{"input_ids": [7, 8], "labels": [1, 2]}, {"input_ids": [9], "labels": [3]}]
    assert pad_batch(bert, rows) == bert.pad(rows).data
    assert (
        pad_batch(bert, rows, return_attention_mask=False)
        == bert.pad(rows, return_attention_mask=False).data
    )
    assert pad_batch(bert, {"input_ids": []}) == {"input_ids": []}
