"""One interface over the kinds of data that a loader takes."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastcollate.loader.grouping import Numbers
from fastcollate.sources.arrow import ArrowSource, arrow_source, is_dataset

_ROWS_AT_ONCE = 1024


class Source:
    def __init__(self, data: Any, fields: Sequence[str] | None) -> None:
        """`fields` names the parts of rows that are tuples."""
        self._data, self._fields = data, fields
        caching = sys.modules.get("fastcollate.caching.rows")
        self._is_cache = caching is not None and isinstance(data, caching.CachedRows)
        self._is_dataset = is_dataset(data)
        self._opened: tuple[str | None, ArrowSource | None] | None = None
        if (arrow := self._arrow) is None:
            _check_indexable(data)
        self.count = len(data if arrow is None else arrow)

    @property
    def _arrow(self) -> ArrowSource | None:
        """The table that has the lengths. It has the rows too, unless they need decoding."""
        data = self._data
        # `set_format` and `set_transform` change a dataset in place, and each renews this.
        fingerprint = data._fingerprint if self._is_dataset else None
        if self._opened is None or self._opened[0] != fingerprint:
            self._opened = fingerprint, data.source() if self._is_cache else arrow_source(data)
        return self._opened[1]

    @property
    def is_stored(self) -> bool:
        """Whether the rows are just there, and not computed on each visit."""
        return self._arrow is not None or type(self._data) in (list, tuple)

    def check_unchanged(self) -> None:
        if self._arrow is None and len(self._data) != self.count:
            raise ValueError(
                f"the data had {self.count} rows when the loader was made, and has "
                f"{len(self._data)} now; make a new Loader"
            )

    def take(self, numbers: Numbers) -> Any:
        if (arrow := self._arrow) is not None and (not self._is_cache or self._data.is_native):
            return arrow.take(numbers)
        if fetch := getattr(self._data, "__getitems__", None):
            return fetch(numbers.tolist())
        return [self._data[number] for number in numbers.tolist()]

    def lengths(self, column: str) -> Numbers:
        """Each row's number of tokens in `column`."""
        if self._arrow is not None and self.count:
            # The column's offsets count tokens only if its lists hold no further lists.
            stored = self._arrow.take(np.zeros(1, np.int64))[0].get(column)
            if _is_flat(stored):
                return self._arrow.lengths(column)
        lengths = (_length(cell, row, column) for row, cell in enumerate(self._cells(column)))
        return np.fromiter(lengths, np.int64, self.count)

    def choices(self, column: str) -> tuple[Numbers, Numbers]:
        """Each row's number of sequences in `column`, and the length of the longest."""
        shapes = np.zeros((2, self.count), np.int64)
        for row, cell in enumerate(self._cells(column)):
            count = _count(cell, row, column)
            shapes[:, row] = count, max((_count(one, row, column) for one in cell), default=0)
        return shapes[0], shapes[1]

    def first(self, column: str) -> Any:
        """Row 0's value, or `None` if it has none."""
        if self.count == 0:
            return None
        return self._cell(self.take(np.zeros(1, np.int64))[0], column)

    def _cells(self, column: str) -> Iterator[Any]:
        for start in range(0, self.count, _ROWS_AT_ONCE):
            for row in self.take(np.arange(start, min(start + _ROWS_AT_ONCE, self.count))):
                yield row.get(column) if type(row) is dict else self._cell(row, column)

    def _cell(self, row: Any, column: str) -> Any:
        if isinstance(row, Mapping):
            return row.get(column)
        if self._fields is not None and isinstance(row, list | tuple):
            return dict(zip(self._fields, row, strict=False)).get(column)
        if hasattr(row, column) or not hasattr(row, "__len__"):
            return getattr(row, column, None)
        # A bare row is its ids, and has no labels.
        return None if column in ("label", "labels") else row


def _check_indexable(data: Any) -> None:
    kind = type(data).__name__
    if isinstance(data, Mapping):
        raise ValueError(
            f"data is a {kind} with the keys {list(data)[:8]}; pass one split of a dataset, or "
            "for a dict of columns Dataset.from_dict(data) or a list of its rows"
        )
    if isinstance(data, str | bytes) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise ValueError(
            f"data is a {kind}, which has no numbered rows; pass a datasets.Dataset, an Arrow "
            "table, or a sequence or a stream of rows"
        )


def _count(cell: Any, row: int, column: str) -> int:
    if isinstance(cell, str) or not hasattr(cell, "__len__") or getattr(cell, "ndim", 1) == 0:
        found = "no value" if cell is None else f"a {type(cell).__name__}"
        raise ValueError(
            f"row {row}, column {column!r}: {found}, where max_tokens and pack need tokens to "
            "count; tokenize the data first, or pass batch_size alone"
        )
    return len(cell)


def _is_flat(cell: Any) -> bool:
    if isinstance(cell, str | bytes | Mapping) or not hasattr(cell, "__len__"):
        return False
    if getattr(cell, "ndim", 1) != 1:
        return False
    return len(cell) == 0 or getattr(cell[0], "ndim", hasattr(cell[0], "__len__")) == 0


def _length(cell: Any, row: int, column: str) -> int:
    length = len(cell) if type(cell) is list else _count(cell, row, column)
    # `tokenizer(text, return_tensors="pt")` gives the shape (1, n).
    return _count(cell[0], row, column) if length == 1 and not _is_flat(cell) else length
