"""Arrow data that is corrupt, or that its producer changes or fails to deliver."""

import ctypes

import numpy as np
import pytest

from fastcollate._native import ArrowNumbers
from fastcollate.arrow import arrow_source
from robustness.capped import capped
from robustness.collators import NAMES, as_lists, make

pa = pytest.importorskip("pyarrow")
# The first array imports pandas, if there is one, which has no room under the cap.
pa.array([0])


def lists_on(offsets, values):
    """pyarrow checks offsets as it builds an array, so they are to be changed afterwards."""
    lists = pa.ListArray if offsets.dtype == np.int32 else pa.LargeListArray
    return lists.from_arrays(offsets, values)


BAD_OFFSETS = ([0, 3, 1, 4], [0, 9, 2, 4], [0, -1, 2, 4], [-1, 1, 2, 4], [0, 1, 2, 2**31 - 1])


@pytest.mark.slow
@capped(*BAD_OFFSETS)
def test_bad_offsets_are_refused_at_every_level(bad):
    for dtype in (np.int32, np.int64):
        offsets = np.array([0, 1, 2, 4], dtype)
        flat = lists_on(offsets, pa.array([7, 8, 9, 10]))
        nested = [lists_on(np.int32([0, 3]), flat), pa.FixedSizeListArray.from_arrays(flat, 3)]
        tables = [pa.table({"input_ids": column}) for column in (flat, *nested)]
        offsets[:] = bad
        for name in set(NAMES) - {"pad"}:
            for table in tables:
                with pytest.raises(ValueError, match="column 'input_ids': the Arrow data is corr"):
                    make(name)(table)


@capped(*BAD_OFFSETS)
def test_offsets_that_go_bad_after_the_check_are_refused(bad):
    offsets = np.int32([0, 1, 2, 4])
    source = arrow_source(pa.table({"input_ids": lists_on(offsets, pa.array([7, 8, 9, 10]))}))
    offsets[:] = bad
    with pytest.raises(ValueError, match="changed after it was opened"):
        make("padding")(source.take(range(3)))


@capped(70, 900)
def test_types_nested_too_deep_are_refused(depth):
    column = pa.array([7])
    for _ in range(depth):
        column = lists_on(np.int32([0, 1]), column)
    with pytest.raises(ValueError, match="nest more than 64 deep"):
        ArrowNumbers(pa.table({"input_ids": column}), None)


def test_a_child_that_is_too_short_is_refused():
    column = pa.FixedSizeListArray.from_arrays(pa.array([7, 8, 9, 10]), 2)
    schema, array = pa.record_batch({"input_ids": column}).__arrow_c_array__()
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(array, b"arrow_array")
    # An `ArrowArray` starts with its length, and its seventh field points to its children.
    for _ in range(2):
        children = ctypes.c_void_p.from_address(address + 48).value
        address = ctypes.c_void_p.from_address(children).value
    ctypes.c_int64.from_address(address).value = 3
    producer = type("Producer", (), {"__arrow_c_array__": lambda *_: (schema, array)})()
    with pytest.raises(ValueError, match="column 'input_ids': the Arrow data is corrupt"):
        ArrowNumbers(producer, None)


def test_a_null_row_in_a_stream_is_not_read_as_data():
    rows = pa.StructArray.from_arrays([pa.array([[7], [8]])], ["ids"], mask=pa.array([False, True]))
    with pytest.raises(ValueError, match="null as a whole"):
        ArrowNumbers(pa.chunked_array([rows]), None)


def test_an_empty_chunk_needs_no_offsets():
    kind = pa.list_(pa.int64())
    empty = pa.Array.from_buffers(kind, 0, [None, None], children=[pa.array([], pa.int64())])
    table = pa.table({"input_ids": pa.chunked_array([empty, pa.array([[7]])])})
    assert as_lists(make("default")(table)) == {"input_ids": [[7]]}


def test_a_stream_that_fails_gives_its_own_message():
    def batches():
        yield pa.record_batch({"ids": [[7]]})
        raise OSError("the disk is gone")

    reader = pa.RecordBatchReader.from_batches(pa.schema({"ids": pa.list_(pa.int64())}), batches())
    with pytest.raises(ValueError, match="the disk is gone"):
        ArrowNumbers(reader, None)


def test_a_stream_is_read_once():
    capsule = pa.table({"ids": [[7]]}).__arrow_c_stream__()
    producer = type("Producer", (), {"__arrow_c_stream__": lambda *_: capsule})()
    ArrowNumbers(producer, None)
    with pytest.raises(ValueError, match="read before"):
        ArrowNumbers(producer, None)
