"""Reads rows that have no numbers, one window at a time."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Set
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

from fastcollate.loader.grouping import Groups, group
from fastcollate.loader.identity import identify
from fastcollate.loader.settings import Settings
from fastcollate.loader.sources import Source
from fastcollate.loader.widths import main_column, sizes_of
from fastcollate.sources.arrow import is_arrow


def _is_iterable_dataset(data: Any, module: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), "IterableDataset", ()))


def is_stream(data: Any) -> bool:
    # A set's order differs from one process to the next.
    if not isinstance(data, Iterable) or isinstance(data, Mapping | Set) or is_arrow(data):
        return False
    is_numbered = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return not is_numbered or _is_iterable_dataset(data, "torch.utils.data")


def copy_of(row: Any) -> Any:
    """A generator may fill one row again and again, and a collator may pop from it."""
    if type(row) is dict:
        return row.copy()
    has_fields = isinstance(row, MutableMapping | SimpleNamespace) or is_dataclass(row)
    return copy.copy(row) if has_fields else row


@dataclass(eq=False)
class Window:
    number: int
    # The stream's number for `rows[0]`, and the stream's own state just before that row.
    first: int
    start: Any
    rows: list[Any]
    # What is never split but at the stream's end: packs, batches within a budget, or single rows.
    units: Groups
    column: str

    @cached_property
    def identity(self) -> dict[str, Any]:
        return identify(Source(self.rows, None), self.column)


class Stream:
    def __init__(self, data: Any, collator: Any, settings: Settings, size: int) -> None:
        self._data, self._collator, self._settings, self.size = data, collator, settings, size
        self._has_state = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        # A loaded state sticks to a dataset for every later pass, so each pass reads a copy.
        self.is_copied = _is_iterable_dataset(data, "datasets")
        # Whether `iter(data)` may go on after the rows that were read, and so lose those held here.
        self.keeps_place = not self.is_copied and (self._has_state or isinstance(data, Iterator))
        self._had_rows = self._is_open = False
        self._window(0, None, [], 0)  # Refuses a collator that doesn't suit the settings.

    def windows(self, epoch: int, number: int, start: Any) -> Iterator[Window]:
        """The windows from `number` on. Without the state `start`, earlier rows are skipped."""
        data, rows = self._open(epoch, start)
        if start is None:
            next(islice(rows, number * self.size, number * self.size), None)
        for at in count(number):
            held = [copy_of(row) for row in islice(rows, self.size)]
            if not held and at == 0 and self._had_rows:
                raise self._used_up()
            if held:
                self._had_rows = True
                window = self._window(at, start, held, epoch)
                start = copy.deepcopy(data.state_dict()) if self._has_state else None
                yield window
            if len(held) < self.size:
                break
        self._is_open = False

    def _open(self, epoch: int, start: Any) -> tuple[Any, Iterator[Any]]:
        data = self._data
        if start is not None and not self._has_state:
            raise ValueError(
                f"the state is for a stream with load_state_dict, which a {type(data).__name__} "
                "lacks; set state['stream']['source'] = None to skip rows instead"
            )
        if start is None and self._is_open and isinstance(data, Iterator):
            raise self._used_up()
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        if self.is_copied:
            # `copy.copy` would give both datasets one `__dict__`.
            data = object.__new__(type(self._data))
            vars(data).update(vars(self._data))
        if start is not None:
            data.load_state_dict(copy.deepcopy(start))
        self._is_open = True
        return data, iter(data)

    def _used_up(self) -> ValueError:
        return ValueError(
            f"data is a {type(self._data).__name__} that can't be read from its start again; pass "
            "an IterableDataset or an object whose __iter__ starts afresh, or make a new Loader"
        )

    def _window(self, number: int, start: Any, rows: list[Any], epoch: int) -> Window:
        first, settings = number * self.size, self._settings
        source = Source(rows, getattr(self._collator, "columns", None))
        try:
            sizes = sizes_of(source, self._collator, settings)
        except ValueError as error:
            message = re.sub(r"^row (\d+),", lambda row: f"row {first + int(row[1])},", str(error))
            error.args = (message,)
            raise
        if settings.max_tokens is None:
            settings = replace(settings, batch_size=1)
        units = group(len(rows), sizes, settings, epoch, number)
        return Window(number, first, start, rows, units, main_column(self._collator))
