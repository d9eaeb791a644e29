"""The native reader of Arrow data, given what `datasets` would never let through."""

import numpy as np
import pyarrow as pa
import pytest

from fastcollate._native import ArrowColumn


class OnlyAnArray:
    def __init__(self, source):
        self.capsules = source.__arrow_c_array__()

    def __arrow_c_array__(self, requested_schema=None):
        return self.capsules


def test_an_array_capsule_is_read_once():
    source = OnlyAnArray(pa.record_batch({"ids": [[1], None, [2, 3]]}).slice(1))
    assert ArrowColumn(source).lengths().tolist() == [-1, 2]
    with pytest.raises(ValueError, match="read before"):
        ArrowColumn(source)


@pytest.mark.parametrize("source", [pa.array([1]), pa.chunked_array([[1]])])
def test_what_is_not_a_table_is_refused(source):
    with pytest.raises(ValueError, match="a table"):
        ArrowColumn(source)


@pytest.mark.parametrize("bad", [[0, 3, 1, 4], [0, 9, 2, 4], [0, -1, 2, 4], [0, 1, 2, 9]])
def test_bad_offsets_are_refused(bad):
    offsets = np.array([0, 1, 2, 4], np.int32)
    lists = pa.ListArray.from_arrays(offsets, pa.array([1, 2, 3, 4]))
    table = pa.table({"ids": pa.chunked_array([pa.array([[1], [2]]), lists])})
    offsets[:] = bad
    with pytest.raises(ValueError, match="column 'ids': the Arrow data is corrupt in row 2 or a"):
        ArrowColumn(table)


@pytest.mark.parametrize(
    ("row", "start", "length"), [(2, 0, 1), (-1, 0, 1), (0, 1, 2), (0, 2**64 - 1, 2)]
)
def test_a_piece_never_reaches_outside_its_row(row, start, length):
    column = ArrowColumn(pa.table({"ids": [[1, 2], [3, 4]]}))
    with pytest.raises(IndexError, match="no such row or token"):
        column.take_tokens(np.int64([row]), np.uint64([start]), np.uint32([length]))


def test_every_row_is_found_among_chunks_of_any_size():
    sizes = [0, 1, 0, 0, 300, 2, 1, 1, 0, 77, 0]
    chunks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    column = ArrowColumn(pa.table({"n": pa.chunked_array(chunks)}))
    rows = np.random.default_rng(0).permutation(sum(sizes))
    assert pa.array(column.take_rows(rows)).to_pylist() == rows.tolist()
    with pytest.raises(IndexError, match="no such row"):
        column.take_rows(np.int64([sum(sizes)]))


def test_the_buffers_outlive_the_table_and_are_released_with_the_column():
    before = pa.total_allocated_bytes()
    column = ArrowColumn(pa.table({"ids": [[7] * 100_000]}))
    assert pa.total_allocated_bytes() > before + 500_000
    assert pa.array(column.take_rows(np.int64([0]))).to_pylist() == [[7] * 100_000]
    del column
    assert pa.total_allocated_bytes() <= before
