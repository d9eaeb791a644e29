"""Reads a stream one window of rows at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from fastcollate.base.arguments import bounded
from fastcollate.base.errors import RowError, relocate
from fastcollate.base.protocols import Row
from fastcollate.collators.inputs.row_fields import copy_of
from fastcollate.data.sources.kinds import is_iterable_dataset

WINDOW_ROWS = 10_000

ItemT = TypeVar("ItemT")


def window_size(option: str, rows: int | None, default: int = WINDOW_ROWS) -> int:
    return default if rows is None else bounded(option, rows, 1, bits=31)


@contextmanager
def counting_rows_from(first: int) -> Iterator[None]:
    """Adds `first` to the row of any `RowError`, so that it counts from the stream's start."""
    try:
        yield
    except RowError as error:
        relocate(error, first_row=first)
        raise


def in_windows(
    items: Iterable[ItemT], size: int, size_of: Callable[[ItemT], int] | None = None
) -> Iterator[list[ItemT]]:
    """Yields lists of `size` items, and reads no item ahead.

    With `size_of`, each list instead has the fewest items whose sizes add up to at least `size`.
    """
    items = iter(items)
    while True:
        if size_of is None:
            total = len(window := list(islice(items, size)))
        else:
            total, window = 0, []
            for item in items:
                window.append(item)
                if (total := total + size_of(item)) >= size:
                    break
        if window:
            yield window
        if total < size:
            return


class Window(NamedTuple):
    number: int
    # The index of `rows[0]` in the stream, and the stream's `state_dict()` from just before that
    # row.
    first: int
    start: object
    rows: list[Row]


class RowStream:
    def __init__(self, data: Iterable[Row], size: int) -> None:
        self._data, self.size = data, size
        self._has_state = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        # A loaded state sticks to a dataset for every later pass, so each pass reads a copy.
        self.is_copied = is_iterable_dataset(data, "datasets")
        # Whether `iter(data)` is known to go on after the rows that were read.
        self.keeps_place = not self.is_copied and (self._has_state or isinstance(data, Iterator))
        self._had_rows = False
        # How many reads were started since the last one that reached the stream's end.
        self._unfinished = 0

    def windows(self, epoch: int, number: int, start: object) -> Iterator[Window]:
        """The windows from `number` on. Without the state `start`, earlier rows are skipped."""
        data = self._open(epoch, start)
        rows = iter(data)
        if start is None:
            next(islice(rows, number * self.size, number * self.size), None)
        window = None
        for at, held in enumerate(in_windows(map(copy_of, rows), self.size), number):
            self._had_rows = True
            window = Window(at, at * self.size, start, held)
            start = copy.deepcopy(data.state_dict()) if self._has_state else None
            yield window
        if window is None and number == 0 and self._had_rows:
            raise self._used_up()
        was_shared, self._unfinished = self._unfinished > 1, 0
        # If a new read finds the stream empty, all reads share one iterator. An earlier, unfinished
        # read has then taken rows from this one.
        is_own = self.is_copied or self.keeps_place
        if was_shared and self._had_rows and not is_own and not list(islice(data, 1)):
            raise self._used_up(", so an unfinished pass took rows that this epoch lacks")

    def _open(self, epoch: int, start: object) -> Any:
        data: Any = self._data
        if start is not None and not self._has_state:
            raise ValueError(
                f"the state is for a stream with load_state_dict, which a {type(data).__name__} "
                "lacks; set state['stream']['source'] = None to skip rows instead"
            )
        if start is None and self._unfinished and isinstance(data, Iterator):
            raise self._used_up()
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        if self.is_copied:
            # `copy.copy` would give both datasets one `__dict__`.
            data = object.__new__(type(self._data))
            vars(data).update(vars(self._data))
        if start is not None:
            data.load_state_dict(copy.deepcopy(start))
        self._unfinished += 1
        return data

    def _used_up(self, consequence: str = "") -> ValueError:
        return ValueError(
            f"data is a {type(self._data).__name__} that can't be read from its start again"
            f"{consequence}; pass an IterableDataset, or an object whose __iter__ starts afresh"
        )
