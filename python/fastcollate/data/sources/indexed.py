"""The source for any map-style dataset: an object with `__len__` and `__getitem__`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from fastcollate.base.errors import RowError
from fastcollate.base.progress import Progress
from fastcollate.base.protocols import Cell, Row
from fastcollate.collators.inputs.row_fields import is_series
from fastcollate.data.sources.identity import identify
from fastcollate.data.sources.source import Identity, Lengths, Numbers, Source, TokenColumn

_ROWS_AT_ONCE = 1024


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, number: int, /) -> Row: ...


class IndexedSource:
    def __init__(self, data: Indexable, fields: Sequence[str] | None = None) -> None:
        """`fields` names the items of rows that are tuples."""
        self._data, self._fields = data, fields

    def __len__(self) -> int:
        return len(self._data)

    def take(self, numbers: Numbers) -> list[Row]:
        if fetch := getattr(self._data, "__getitems__", None):
            return fetch(numbers.tolist())  # type: ignore[no-any-return]
        return [self._data[number] for number in numbers.tolist()]

    def lengths(self, columns: Sequence[TokenColumn]) -> list[Lengths]:
        return measure_rows(self, columns, self._fields)

    def identity(self, ids: str) -> Identity:
        return identify(self, ids, is_stored=type(self._data) in (list, tuple))


def measure_rows(
    source: Source, columns: Sequence[TokenColumn], fields: Sequence[str] | None = None
) -> list[Lengths]:
    """`Source.lengths`, by reading every row."""
    size = len(source)
    found = [np.empty((1 + column.has_several_sequences, size), np.int64) for column in columns]
    with Progress("Measuring lengths", size) as progress:
        for start in range(0, size, _ROWS_AT_ONCE):
            rows = source.take(np.arange(start, min(start + _ROWS_AT_ONCE, size)))
            for column, lengths in zip(columns, found, strict=True):
                measured = _measured(rows, start, column, fields)
                lengths[:, start : start + len(rows)] = np.transpose(measured)
            progress.advance(len(rows))
    return [Lengths(*lengths) for lengths in found]


def _measured(
    cells: Sequence[Row], first: int, column: TokenColumn, fields: Sequence[str] | None
) -> list[int | tuple[int, int]]:
    measure, name = _shape if column.has_several_sequences else _length, column.name
    for key in column.path:
        cells = [c.get(key) if type(c) is dict else cell_of(c, key, fields) for c in cells]
    return [measure(cell, row, name) for row, cell in enumerate(cells, first)]


def cell_of(row: Row, name: str, fields: Sequence[str] | None) -> Cell:
    """The row's value in the column `name`, or `None` if it has none."""
    if isinstance(row, Mapping):
        return row[name] if name in row else None  # noqa: SIM401 `get` bypasses `__getitem__`.
    if fields is not None and isinstance(row, list | tuple):
        return dict(zip(fields, row, strict=False)).get(name)
    if hasattr(row, name) or is_series(row) or not hasattr(row, "__len__"):
        return getattr(row, name, None)
    # A bare row is its ids, and has no labels.
    return None if name in ("label", "labels") else row


def _count(cell: Cell, row: int, column: str) -> int:
    if isinstance(cell, str) or not hasattr(cell, "__len__") or getattr(cell, "ndim", 1) == 0:
        found = "no value" if cell is None else f"a {type(cell).__name__}"
        raise RowError(
            f"{found}, where max_tokens and pack need tokens to count; tokenize the data first, "
            "or pass batch_size alone",
            row,
            column,
        )
    return len(cell)


def _length(cell: Cell, row: int, column: str) -> int:
    length = len(cell) if type(cell) is list else _count(cell, row, column)
    # `tokenizer(text, return_tensors="pt")` gives the shape (1, n).
    if length == 1 and getattr(first := next(iter(cell)), "ndim", hasattr(first, "__len__")):
        return _count(first, row, column)
    return length


def _shape(cell: Cell, row: int, column: str) -> tuple[int, int]:
    sequences = _count(cell, row, column)
    return max((_count(one, row, column) for one in cell), default=0), sequences
