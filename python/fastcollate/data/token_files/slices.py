"""The source behind `TokenRows`."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Cell, Row
from fastcollate.collators.inputs.arrow_rows import ArrowRows, InPlace
from fastcollate.data.sources.identity import identify
from fastcollate.data.sources.indexed import measure_rows
from fastcollate.data.sources.source import Identity, Lengths, Numbers, TokenColumn
from fastcollate.data.token_files.mapped import by_name, reopened
from fastcollate.data.token_files.shards import Shards, Tokens, arrays_of, read_only

# Tokens are scanned in blocks of this size, so that Ctrl-C can interrupt between blocks.
_TOKENS_AT_ONCE = 2**22


class Slices:
    def __init__(
        self, values: Tokens, bounds: Numbers | int, marker: int | None = None, is_bos: bool = False
    ) -> None:
        """`bounds` is the rows' offsets, or the length of every row.

        With a `marker`, each row is a pack of documents that end in that id or, with `is_bos`,
        begin with it.
        """
        if not isinstance(bounds, int):
            bounds = np.asarray(np.require(bounds, None, ["C", "A"])).view()
        self.values, self.bounds = read_only(values), bounds
        self.marker, self.is_bos = marker, is_bos
        arrays = arrays_of(self.values)
        is_plain = values.dtype.isnative and all(
            array.flags.aligned and array.flags.c_contiguous for array in arrays
        )
        self._reader = _native.SliceReader(arrays, bounds, marker, is_bos) if is_plain else None
        names = ["input_ids"] if marker is None else ["input_ids", "seq_lengths"]
        self._columns: list[tuple[str, int | list[Cell]]] = [(n, at) for at, n in enumerate(names)]
        # A cached `arange` of the last batch's size, since the next batch is likely to be as large.
        self._table_rows = np.arange(0, dtype=np.int64)

    def pickled(self) -> dict[str, Any]:
        """The rows as plain values, with each mapped file given by its name."""
        bounds = self.bounds if isinstance(self.bounds, int) else by_name([self.bounds])
        values = by_name(arrays_of(self.values))
        return {"values": values, "bounds": bounds, "marker": self.marker, "is_bos": self.is_bos}

    @classmethod
    def unpickled(cls, saved: Mapping[str, Any]) -> Slices:
        arrays, bounds = reopened(saved["values"]), saved["bounds"]
        values = arrays[0] if len(arrays) == 1 else Shards(arrays)
        bounds = bounds if isinstance(bounds, int) else reopened(bounds)[0]
        return cls(values, bounds, saved["marker"], saved["is_bos"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Slices.unpickled, (self.pickled(),)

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
        if self._reader is None:
            return None
        if len(rows := self._table_rows) != len(numbers):
            rows = self._table_rows = np.arange(len(numbers), dtype=np.int64)
        return self._reader.table(numbers), rows, self._columns

    def rows(self, numbers: Numbers) -> list[Row]:
        """The rows, with their ids copied to int64.

        Other libraries' collators would keep the stored dtype, which an embedding may not accept.
        """
        rows = [self.view(number) for number in numbers.tolist()]
        for at, row in enumerate(rows):
            if row["input_ids"].dtype.str[1:] == "u8" and (row["input_ids"] >= 2**63).any():
                raise RowError("an id does not fit int64", at, "input_ids")
            row["input_ids"] = row["input_ids"].astype(np.int64)
        # A `Trainer` would take `seq_lengths` out of a dict, and the documents would merge.
        return rows if self.marker is None else list(map(UserDict, rows))

    def view(self, number: int) -> dict[str, Cell]:
        if isinstance(bounds := self.bounds, int):
            ids = self.values[number * bounds : (number + 1) * bounds]
        else:
            ids = self.values[bounds[number] : bounds[number + 1]]
        if isinstance(ids, Shards):
            ids = read_only(np.asarray(ids))
        if self.marker is None:
            return {"input_ids": ids}
        lengths = np.diff(document_offsets(ids, self.marker, self.is_bos))
        return {"input_ids": ids, "seq_lengths": lengths.tolist()}

    def between(self, first: int, last: int) -> Slices:
        bounds = self.bounds
        if isinstance(bounds, int):
            values = self.values[first * bounds : last * bounds]
            return Slices(values, bounds, self.marker, self.is_bos)
        return Slices(self.values, bounds[first : last + 1], self.marker, self.is_bos)

    def chunked(self, length: int) -> Slices:
        bounds = self.bounds
        if isinstance(bounds, int):
            bounds = np.arange(len(self) + 1, dtype=np.int64) * bounds
        pieces = np.maximum(-(-np.diff(bounds) // length), 1)
        firsts = np.cumsum(pieces) - pieces
        offsets = np.repeat(bounds[:-1] - firsts * length, pieces)
        offsets += np.arange(len(offsets), dtype=np.int64) * length
        return Slices(self.values, np.append(offsets, bounds[-1]), self.marker, self.is_bos)


def document_offsets(values: Tokens, marker: int, is_bos: bool) -> Numbers:
    """The documents' offsets. `marker` ends each document or, with `is_bos`, begins it."""
    if len(values) == 0:
        return np.zeros(1, np.int64)
    found, position, dtype = [np.zeros(1, np.int64)], 0, values.dtype.newbyteorder("=")
    # Leaving out the first token moves each boundary from after its marker to before it.
    for array in arrays_of(values[1:] if is_bos else values[:-1]):
        for start in range(0, len(array), _TOKENS_AT_ONCE):
            block = np.require(array[start : start + _TOKENS_AT_ONCE], dtype, ["C", "A"])
            found.append(_native.document_ends(block, marker, position))
            position += len(block)
    return np.concatenate([*found, np.array([len(values)], np.int64)])
