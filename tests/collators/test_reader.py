"""The reader of lists works in blocks of 16, with each width of vector."""

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import _native


@pytest.fixture(autouse=True, params=["baseline", "widest"])
def vectors(request):
    _native.use_baseline(request.param == "baseline")
    yield
    _native.use_baseline(False)


@pytest.mark.parametrize("odd", [0, -1, 2**30 - 1, 2**30, -(2**30), True, np.int8(3), 0.5])
@pytest.mark.parametrize("pattern", [[1000], range(1000, 1052), [-100, 0, 3], [0, *range(1, 35)]])
def test_an_odd_item_is_read_at_every_place_of_every_length(odd, pattern):
    for length in range(2, 52):
        base = (list(pattern) * length)[:length]
        rows = [[*base[:at], odd, *base[at + 1 :]] for at in range(length)]
        assert fc.pad(rows).tolist() == rows


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f4"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_of_every_length_and_alignment_is_written(dtype, side):
    rows = [[1] * length for length in range(68)]
    padded = fc.pad(rows, pad_value=9, side=side, dtype=dtype)
    step = 1 if side == "right" else -1
    assert padded.tolist() == [(row + [9] * (67 - len(row)))[::step] for row in rows]


def test_every_dtype_of_numpy_is_known_by_its_number():
    for code in "?bBhHiIlLqQefd":
        row = np.array([1, 0], code)
        assert fc.pad([row]).dtype == row.dtype
        assert fc.pad([row]).tolist() == [[1, 0]]
