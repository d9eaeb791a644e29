"""Rows and feature objects as a table, made one window of rows at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from operator import length_hint
from typing import IO, NamedTuple

import pyarrow as pa

from fastcollate.base.errors import RowError
from fastcollate.base.progress import Progress
from fastcollate.base.protocols import Cell, Row
from fastcollate.collators.inputs.row_fields import DEEPEST, fields_of, snapshot
from fastcollate.data.caching import decoding, encoding
from fastcollate.data.sources.stream_windows import in_windows

BYTES_AT_ONCE = 16 << 20
# The rough size of a number as a Python object. An array's elements may become such objects too.
_VALUE_BYTES = 32


def tabulate(
    result: Iterable[Row], scratch: IO[bytes]
) -> tuple[encoding.Form, pa.Schema, Iterator[pa.Table], int]:
    """Converts rows to Arrow. Returns their form, the schema, the tables and the number of rows.

    The tables have a column for each field, or the one column `row` for bare rows. A column's type
    is not final until the last row, so until then the windows wait in the file `scratch`.
    """
    encoder, windows, first = _WindowEncoder(scratch), [], 0
    given = _rows_of(result)
    total = length_hint(next(iter(result.values()), ()) if isinstance(result, Mapping) else result)
    with Progress("Caching", total or None) as progress:
        for rows in in_windows(_checked(given, progress), BYTES_AT_ONCE, _bytes_in):
            windows.append(encoder.write(rows, first))
            first += len(rows)
    # An early window's arrays may widen the type once more, as they become lists.
    while any(window.encoding != encoder.encoding for window in windows):
        windows = list(map(encoder.widened, windows))
    form, kind = encoder.encoding
    batches = (_as_batch(encoder.read(window), form) for window in windows)
    parts = in_windows(batches, BYTES_AT_ONCE, lambda batch: batch.nbytes)
    schema = _as_batch(pa.array([], kind), form).schema
    return form, schema, (pa.Table.from_batches(part).combine_chunks() for part in parts), first


class _Written(NamedTuple):
    """A window in the scratch file."""

    first_row: int
    offset: int
    encoding: tuple[encoding.Form, pa.DataType]


class _WindowEncoder:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        # The form and the type that hold all rows so far.
        self.encoding: tuple[encoding.Form, pa.DataType] = "plain", pa.null()

    def write(self, rows: list[Row], first: int) -> _Written:
        # Example values stand in for the other windows, so that types only widen and a clash
        # raises.
        others = encoding.examples(*self.encoding)
        array, form = encoding.encode(
            others + rows, lambda at: (first + max(at - len(others), 0), "")
        )
        self.encoding = form, array.type
        offset = self._scratch.seek(0, os.SEEK_END)
        batch = pa.record_batch([array[len(others) :]], ["row"])
        with pa.ipc.new_stream(self._scratch, batch.schema) as writer:
            writer.write(batch)
        return _Written(first, offset, self.encoding)

    def read(self, window: _Written) -> pa.Array:
        self._scratch.seek(window.offset)
        return pa.ipc.open_stream(self._scratch).read_next_batch().column(0)

    def widened(self, window: _Written) -> _Written:
        if window.encoding == self.encoding:
            return window
        return self.write(decoding.decode(self.read(window), window.encoding[0]), window.first_row)


def _as_batch(array: pa.Array, form: encoding.Form) -> pa.RecordBatch:
    if form[0] == "record":
        return pa.RecordBatch.from_struct_array(array)
    return pa.record_batch([array], ["row"])


def _rows_of(result: Iterable[Row]) -> Iterator[Row]:
    if isinstance(result, Mapping):
        return _transposed(_fields(result))
    rows = map(_fields, result)
    return rows if type(result) in (list, tuple) else map(snapshot, rows)


def _transposed(columns: Mapping[str, Cell]) -> Iterator[Row]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
            raise ValueError(
                f"build() returned a dict whose {name!r} is a {type(column).__name__}, not a "
                "value for each row; return rows, or a dict of columns"
            )
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"build() returned columns that differ in their number of rows: {counts}")
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def _fields(row: Row) -> Row:
    return row if (fields := fields_of(row)) is None else fields


def _checked(rows: Iterable[Row], progress: Progress) -> Iterator[Row]:
    """Yields the rows, and raises at any row whose fields differ from the first row's."""
    for number, row in enumerate(rows):
        if number == 0:
            kind, names = type(row), set(row) if isinstance(row, dict) else None
        if names is None:
            if isinstance(row, dict):
                raise RowError(f"a {kind.__name__}, but later rows have fields", 0)
        elif not isinstance(row, dict):
            raise RowError(f"a {type(row).__name__}, but row 0 has fields", number)
        elif row.keys() != names:
            raise RowError(
                "only one of this row and row 0 has it; give it to every row, as None where it "
                "has no value",
                number,
                min(row.keys() ^ names, key=str),
            )
        progress.advance(1)
        yield row


def _bytes_in(value: Cell, depth: int = 0) -> int:
    """Estimates the memory that encoding `value` takes."""
    if isinstance(value, str | bytes):
        return _VALUE_BYTES + len(value)
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], int | float):
            return _VALUE_BYTES * (1 + len(value))
    elif isinstance(value, Mapping):
        value = value.values()
    elif not (hasattr(value, "__array__") and (shape := getattr(value, "shape", ()))):
        return _VALUE_BYTES
    elif getattr(value, "dtype", None) != "O":
        return _VALUE_BYTES * (1 + math.prod(shape))
    inner = (_bytes_in(item, depth + 1) for item in value) if depth <= DEEPEST else ()
    return _VALUE_BYTES + sum(inner)
