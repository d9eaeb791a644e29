"""The source behind `TokenRows`."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.errors import RowError
from fastcollate.protocols import Array, Cell, Row
from fastcollate.sources.arrow_rows import ArrowRows, InPlace
from fastcollate.sources.identity import identify
from fastcollate.sources.indexed import measure_rows
from fastcollate.sources.mapped import ByName
from fastcollate.sources.source import Identity, Lengths, Numbers, TokenColumn

# Ctrl-C is heard between two blocks.
_TOKENS_AT_ONCE = 2**22


class Slices:
    def __init__(self, values: Array, bounds: Numbers | int, eos_id: int | None = None) -> None:
        """`bounds` is the rows' offsets, or the length of every row."""
        self.values, self.eos_id = np.asarray(values).view(), eos_id
        self.values.flags.writeable = False
        if not isinstance(bounds, int):
            bounds = np.asarray(np.require(bounds, None, ["C", "A"]))
        self.bounds = bounds
        self._is_plain = (
            values.dtype.isnative and values.flags.aligned and values.flags.c_contiguous
        )
        names = ["input_ids"] if eos_id is None else ["input_ids", "seq_lengths"]
        self._columns: list[tuple[str, int | list[Cell]]] = [(n, at) for at, n in enumerate(names)]

    def __reduce__(self) -> tuple[Any, ...]:
        bounds = self.bounds if isinstance(self.bounds, int) else ByName(self.bounds)
        return Slices, (ByName(self.values), bounds, self.eos_id)

    def __len__(self) -> int:
        bounds = self.bounds
        return len(self.values) // bounds if isinstance(bounds, int) else len(bounds) - 1

    def take(self, numbers: Numbers) -> list[Row]:
        return ArrowRows(self, numbers)

    def lengths(self, columns: Sequence[TokenColumn]) -> list[Lengths]:
        if any(column != TokenColumn(("input_ids",)) for column in columns):
            return measure_rows(self, columns)
        bounds = self.bounds
        lengths = (
            np.full(len(self), bounds, np.int64) if isinstance(bounds, int) else np.diff(bounds)
        )
        return [Lengths(lengths) for _ in columns]

    def identity(self, ids: str) -> Identity:
        return identify(self, ids, is_stored=True, thin=True)

    def in_place(self, numbers: Numbers) -> InPlace | None:
        if not self._is_plain:
            return None
        table = _native.slices(self.values, self.bounds, numbers, self.eos_id)
        return table, np.arange(len(numbers), dtype=np.int64), self._columns

    def rows(self, numbers: Numbers) -> list[Row]:
        """With copies in int64, since other collators keep a dtype that no embedding takes."""
        rows = [self.view(number) for number in numbers.tolist()]
        for at, row in enumerate(rows):
            if row["input_ids"].dtype.str[1:] == "u8" and (row["input_ids"] >= 2**63).any():
                raise RowError("an id does not fit int64", at, "input_ids")
            row["input_ids"] = row["input_ids"].astype(np.int64)
        # A `Trainer` would take `seq_lengths` out of a dict, and the documents would merge.
        return rows if self.eos_id is None else list(map(UserDict, rows))

    def view(self, number: int) -> dict[str, Cell]:
        if isinstance(bounds := self.bounds, int):
            ids = self.values[number * bounds : (number + 1) * bounds]
        else:
            ids = self.values[bounds[number] : bounds[number + 1]]
        if self.eos_id is None:
            return {"input_ids": ids}
        lengths = np.diff(document_offsets(ids, self.eos_id))
        return {"input_ids": ids, "seq_lengths": lengths.tolist()}

    def between(self, first: int, last: int) -> Slices:
        bounds = self.bounds
        if isinstance(bounds, int):
            return Slices(self.values[first * bounds : last * bounds], bounds, self.eos_id)
        return Slices(self.values, bounds[first : last + 1], self.eos_id)

    def chunked(self, length: int) -> Slices:
        bounds = self.bounds
        if isinstance(bounds, int):
            bounds = np.arange(len(self) + 1, dtype=np.int64) * bounds
        pieces = np.maximum(-(-np.diff(bounds) // length), 1)
        firsts = np.cumsum(pieces) - pieces
        offsets = np.repeat(bounds[:-1] - firsts * length, pieces)
        offsets += np.arange(len(offsets), dtype=np.int64) * length
        return Slices(self.values, np.append(offsets, bounds[-1]), self.eos_id)


def document_offsets(values: Array, eos_id: int) -> Numbers:
    found, dtype = [np.zeros(1, np.int64)], values.dtype.newbyteorder("=")
    for start in range(0, len(values), _TOKENS_AT_ONCE):
        block = np.require(values[start : start + _TOKENS_AT_ONCE], dtype, ["C", "A"])
        found.append(_native.document_ends(block, eos_id, start))
    if len(values) and values[-1] != dtype.type(eos_id):
        found.append(np.array([len(values)], np.int64))
    return np.concatenate(found)
