"""Reads and copies one row in Python, whatever its type."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from types import MemberDescriptorType, SimpleNamespace

import numpy as np

from fastcollate.base.protocols import Cell, Row

DEEPEST = 16


def is_series(row: Row) -> bool:
    """Whether it is a pandas row with names, as from `frame.iloc[i]`."""
    is_pandas = isinstance(row, getattr(sys.modules.get("pandas"), "Series", ()))
    return is_pandas and len(row) > 0 and all(isinstance(name, str) for name in row.index)


def fields_of(row: Row, names: Sequence[str] | None = None) -> dict[str, Cell] | None:
    """The row's cells by name, or `None` for a bare row. `names` are those of a tuple's items."""
    if type(row) is dict:
        return row
    if isinstance(row, Mapping):
        # `dict(row)` and `row.items()` would bypass a dict subclass's `__getitem__`.
        return {name: row[name] for name in row}
    if isinstance(row, list | tuple):
        names = getattr(row, "_fields", None) if names is None else names
        return None if names is None else dict(zip(names, row, strict=False))
    if isinstance(row, str) or hasattr(row, "__array__"):
        return dict(row.items()) if is_series(row) else None
    declared = [field.name for field in dataclasses.fields(row)] if is_dataclass(row) else []
    slots = [
        name
        for kind in reversed(type(row).__mro__)
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(row, name)
    ]
    fields = {name: getattr(row, name) for name in declared + slots}
    return fields | getattr(row, "__dict__", {}) or None


def copy_of(row: Row) -> Row:
    """A shallow copy of a row, since a generator may reuse it and a collator may pop from it."""
    if type(row) is dict:
        return row.copy()
    if isinstance(row, dict):
        # `copy` goes through a subclass's `items` and `__setitem__`, which may change the values.
        copied = copy.copy(row)
        dict.update(copied, dict.items(row))
        return copied
    has_fields = isinstance(row, MutableMapping | SimpleNamespace) or is_dataclass(row)
    return copy.copy(row) if has_fields or is_series(row) else row


def snapshot(value: Cell, around: tuple[int, ...] = ()) -> Cell:
    """A copy of containers and arrays at every depth, since a generator may refill any of them.

    `deepcopy` would take a tensor's whole storage, and fail on objects that can't be pickled.
    """
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.detach().clone()
    if id(value) in around or len(around) > DEEPEST:
        return value
    around = (*around, id(value))
    if isinstance(value, dict):
        copied = copy.copy(value)
        dict.update(copied, [(name, snapshot(item, around)) for name, item in dict.items(value)])
        return copied
    if isinstance(value, Mapping):
        return {name: snapshot(value[name], around) for name in value}
    if is_series(value):
        return value.map(lambda item: snapshot(item, around))
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
        return value.copy() if isinstance(value, set | bytearray) else value
    is_flat = set(map(type, value)) <= {int, float, bool, str}
    items = list(value) if is_flat else [snapshot(item, around) for item in value]
    return getattr(value, "_make", tuple)(items) if isinstance(value, tuple) else items
