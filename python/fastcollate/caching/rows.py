"""Rows and feature objects as a table, and that table as rows again."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastcollate.caching import encoding, files

_ROWS_AT_ONCE = 256


class Row(dict[str, Any]):
    """A stored row. Code written for feature objects reads its fields as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"the row has no field {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def tabulate(result: Any) -> tuple[Any, encoding.Form]:
    """A record batch with a column for each field, or the one column `row` for bare rows."""
    if isinstance(result, Mapping):
        rows = _transposed(result)
    elif isinstance(result, Iterator):
        rows = [_snapshot(_fields(row)) for row in result]
    else:
        rows = list(map(_fields, result))
    if rows and isinstance(rows[0], dict):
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


def _snapshot(row: Any) -> Any:
    """A generator may fill one buffer again and again."""
    if isinstance(row, dict):
        return {name: _copy(cell) for name, cell in row.items()}
    return _copy(row)


def _copy(cell: Any) -> Any:
    return copy.copy(cell) if isinstance(cell, list | dict | np.ndarray) else cell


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


class CachedRows(Sequence[Any]):
    """The rows in a cache's file, decoded as they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        header, self.table = files.read(path)
        self._form = header["form"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)

    def __repr__(self) -> str:
        return f"<{len(self)} rows of {self.table.column_names} in {self._path}>"

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"row {number} of {len(self)}")
        return self._decode(self.table.slice(number % len(self), 1))[0]

    def __getitems__(self, numbers: Iterable[int]) -> list[Any]:
        """Several rows at once. torch's DataLoader looks for this name."""
        chosen: NDArray[np.int64] = np.fromiter(numbers, np.int64)
        return self._decode(self.table.take(np.where(chosen < 0, chosen + len(self), chosen)))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self._decode(self.table.slice(start, _ROWS_AT_ONCE))

    @property
    def is_native(self) -> bool:
        """Whether the table's rows, as Arrow gives them, are these rows."""
        return self._form[0] == "record" and all(map(encoding.is_native, self._form[1].values()))

    def _decode(self, table: Any) -> list[Any]:
        rows: list[Any] = []
        for batch in table.to_batches():
            if self._form[0] == "record":
                rows += map(Row, encoding.decode(batch.to_struct_array(), self._form))
            else:
                rows += encoding.decode(batch.column(0), self._form)
        return rows
