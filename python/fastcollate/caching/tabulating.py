"""Rows and feature objects as a table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import pyarrow as pa

from fastcollate.caching import encoding
from fastcollate.errors import RowError
from fastcollate.protocols import Cell, Row
from fastcollate.sources.fields import fields_of, snapshot


def tabulate(result: Iterable[Row]) -> tuple[pa.RecordBatch, encoding.Form]:
    """A record batch with a column for each field, or the one column `row` for bare rows."""
    if isinstance(result, Mapping):
        rows = _transposed(_fields(result))
    elif type(result) in (list, tuple):
        rows = list(map(_fields, result))
    else:
        rows = [snapshot(_fields(row)) for row in result]
    if any(isinstance(row, dict) for row in rows):
        _check_fields(rows)
    array, form = encoding.encode(rows, lambda at: (at, ""))
    if form[0] == "record":
        return pa.RecordBatch.from_struct_array(array), form
    return pa.record_batch([array], ["row"]), form


def _transposed(columns: Mapping[str, Cell]) -> list[Row]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
            raise ValueError(
                f"build() returned a dict whose {name!r} is a {type(column).__name__}, not a "
                "value for each row; return rows, or a dict of columns"
            )
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"build() returned columns that differ in their number of rows: {counts}")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _fields(row: Row) -> Row:
    return row if (fields := fields_of(row)) is None else fields


def _check_fields(rows: list[Row]) -> None:
    if not isinstance(rows[0], dict):
        raise RowError(f"a {type(rows[0]).__name__}, but later rows have fields", 0)
    names = rows[0].keys()
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise RowError(f"a {type(row).__name__}, but row 0 has fields", number)
        if row.keys() != names:
            raise RowError(
                "only one of this row and row 0 has it; give it to every row, as None where it "
                "has no value",
                number,
                min(row.keys() ^ names, key=str),
            )
