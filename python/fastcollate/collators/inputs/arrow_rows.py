"""Lazy rows: Arrow data becomes Python objects only when Python code accesses it."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastcollate import _native
from fastcollate.base.errors import RowError, name_dataset_row
from fastcollate.base.protocols import Cell, Row

# One dataset's share of a batch: its table if it has one, its rows, and its part of each column.
Part = tuple[_native.ArrowNumbers | None, NDArray[np.int64], list[int | list[Cell]]]
# The numeric columns; the indices of the rows to read; and each column's name, with its position
# among the numeric columns or, if it is not numeric, its cells.
InPlace = tuple[
    _native.ArrowNumbers | list[Part], NDArray[np.int64], list[tuple[str, int | list[Cell]]]
]


class _Table(Protocol):
    def in_place(self, numbers: NDArray[np.int64]) -> InPlace | None: ...
    def rows(self, numbers: NDArray[np.int64]) -> list[Row]: ...


class _Unread:
    def __repr__(self) -> str:
        return "<a row of zero_copy that has not been read; pass list(rows)>"


_UNREAD = _Unread()


class ArrowRows(list[Row]):
    """A list of rows that holds only their indices until it is first used.

    It has to be a real list, since transformers and torch check for one. Once the rows exist as
    Python objects they may be edited, so from then on our collators read those objects, not Arrow.

    >>> import pyarrow as pa
    >>> from fastcollate.arrow import ArrowSource
    >>> rows = ArrowSource(pa.table({"input_ids": [[7, 8], [9]]})).take([1])
    >>> type(rows) is ArrowRows, rows[0]
    (True, {'input_ids': [9]})
    """

    def __init__(self, source: _Table, numbers: NDArray[np.int64]) -> None:
        # C code can read a list without calling its methods. Placeholders keep it from looking
        # empty.
        list.__init__(self, [_UNREAD] * len(numbers))
        self._pending: tuple[_Table, NDArray[np.int64]] | None = (source, numbers)

    def in_place(self) -> InPlace | None:
        """What Rust needs to read the rows in place, or `None` once they are Python objects."""
        return self._pending and self._pending[0].in_place(self._pending[1])

    def locate(self, error: RowError) -> None:
        """Adds the row's index in the dataset to an error about a row of this batch."""
        if self._pending is not None:
            name_dataset_row(error, self._pending[1])

    def _fill(self) -> None:
        if self._pending is not None:
            list.__init__(self, self._pending[0].rows(self._pending[1]))
            self._pending = None

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow as pa

        return pa.array(list(self), type)

    def __radd__(self, other: list[Row]) -> list[Row]:
        return other + list(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def _filling(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method of `list`, so that it first turns lazy rows into Python objects."""

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        for argument in args:
            if isinstance(argument, ArrowRows):
                argument._fill()
        return method(*args, **kwargs)

    return call


_UNTOUCHED = {"__new__", "__len__", "__getattribute__", "__sizeof__", "__class_getitem__"}
for _name, _method in vars(list).items():
    if callable(_method) and _name not in _UNTOUCHED and _name not in vars(ArrowRows):
        setattr(ArrowRows, _name, _filling(_method))


class PickedRows(ArrowRows):
    """Some of the columns of Arrow rows, for the extension to read in place."""

    def __init__(self, parts: InPlace) -> None:
        self._parts, self._pending = parts, None

    def in_place(self) -> InPlace:
        return self._parts


def row_numbers(given: ArrayLike, size: int) -> NDArray[np.int64]:
    """Checks a user's indices into `size` rows, and returns them with negative ones resolved."""
    rows = np.array(given, ndmin=1)
    if rows.size and (rows.ndim != 1 or rows.dtype.kind not in "iu"):
        raise TypeError(f"row numbers must be a sequence of integers, not of {rows.dtype}")
    if rows.size and not -size <= rows.min() <= rows.max() < size:
        raise IndexError(f"rows {rows.min()} to {rows.max()} are not all among {size} rows")
    return rows.astype(np.int64, copy=False) % max(size, 1)
