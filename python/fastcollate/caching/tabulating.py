"""Rows and feature objects as a table."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fastcollate.caching import encoding


def tabulate(result: Any) -> tuple[Any, encoding.Form]:
    """A record batch with a column for each field, or the one column `row` for bare rows."""
    if isinstance(result, Mapping):
        rows = _transposed(result)
    elif type(result) in (list, tuple):
        rows = list(map(_fields, result))
    else:
        rows = [_snapshot(_fields(row), ()) for row in result]
    if any(isinstance(row, dict) for row in rows):
        _check_fields(rows)
    array, form = encoding.encode(rows, lambda at: (at, ""))
    if form[0] == "record":
        return pa.RecordBatch.from_struct_array(array), form
    return pa.record_batch([array], ["row"]), form


def _transposed(columns: Mapping[str, Any]) -> list[Any]:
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


def _snapshot(value: Any, around: tuple[int, ...]) -> Any:
    """A copy at every depth, since whatever makes the rows may fill one buffer again and again.

    `deepcopy` would take a tensor's whole storage, and fail on what `encode` refuses by name.
    """
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.detach().clone()
    if id(value) in around or len(around) > encoding.DEEPEST:
        return value
    around = (*around, id(value))
    if isinstance(value, Mapping):
        return {name: _snapshot(item, around) for name, item in value.items()}
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
        return value
    is_flat = set(map(type, value)) <= {int, float, bool, str}
    items = list(value) if is_flat else [_snapshot(item, around) for item in value]
    return tuple(items) if isinstance(value, tuple) else items


def _fields(row: Any) -> Any:
    if isinstance(row, Mapping):
        return dict(row)
    if isinstance(row, tuple) and hasattr(row, "_fields"):
        return dict(zip(row._fields, row, strict=True))
    if isinstance(row, list | str) or hasattr(row, "__array__"):
        return row
    declared = dataclasses.fields(row) if dataclasses.is_dataclass(row) else ()
    fields = {field.name: getattr(row, field.name) for field in declared}
    return fields | getattr(row, "__dict__", {}) or row


def _check_fields(rows: list[Any]) -> None:
    if not isinstance(rows[0], dict):
        raise ValueError(f"row 0 is a {type(rows[0]).__name__}, but later rows have fields")
    names = rows[0].keys()
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise ValueError(f"row {number} is a {type(row).__name__}, but row 0 has fields")
        if row.keys() != names:
            name = min(row.keys() ^ names, key=str)
            raise ValueError(
                f"row {number}, field {name!r}: only one of this row and row 0 has it; "
                "give it to every row, as None where it has no value"
            )
