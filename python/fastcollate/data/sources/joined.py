"""Several sources as one, numbered part after part. A batch may have rows of all of them."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from fastcollate.base.errors import RowError, within_part
from fastcollate.base.protocols import Cell, Row
from fastcollate.collators.inputs.arrow_rows import ArrowRows, InPlace, Part
from fastcollate.data.sources.indexed import cell_of
from fastcollate.data.sources.source import Identity, Lengths, Numbers, Source, TokenColumn

# The value to assume for a row that lacks one of these columns, given its number of tokens.
_IMPLIED: dict[str, Callable[[int], Cell]] = {
    "attention_mask": lambda tokens: np.ones(tokens, np.int64),
    "token_type_ids": lambda tokens: np.zeros(tokens, np.int64),
    "seq_lengths": lambda tokens: [tokens],
}


class JoinedSource:
    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        # The number of each part's first row, and then the number of rows.
        self.starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def locate(self, numbers: Numbers) -> tuple[Numbers, Numbers]:
        """Each row's part, and its index within that part."""
        parts = self.starts.searchsorted(numbers, "right") - 1
        return parts, numbers - self.starts[parts]

    def take(self, numbers: Numbers) -> list[Row]:
        parts, own = self.locate(numbers)
        # The parts go in the order of their first rows, which decides the order of the columns.
        places = {part: (parts == part).nonzero()[0] for part in dict.fromkeys(parts.tolist())}
        taken = [
            _completed(self.parts[part].take(own[at]), self._implied[part])
            for part, at in places.items()
        ]
        order = np.concatenate([*places.values(), numbers[:0]]).argsort()
        return ArrowRows(_Taken(taken, order), numbers)

    @cached_property
    def _implied(self) -> list[list[str]]:
        """For each part, the columns to add to its rows because another part has them."""
        firsts = [part.take(np.zeros(1, np.int64))[0] if len(part) else None for part in self.parts]
        names = [set(row) if isinstance(row, Mapping) else set() for row in firsts]
        wanted = [name for name in _IMPLIED if any(name in own for own in names)]
        return [[n for n in wanted if n not in own and "input_ids" in own] for own in names]

    def lengths(self, columns: Sequence[TokenColumn]) -> list[Lengths]:
        measured = []
        for number, part in enumerate(self.parts):
            try:
                measured += [part.lengths(columns)] if len(part) else []
            except RowError as error:
                within_part(error, number)
                raise
        return [_join(lengths) for lengths in zip(*measured, strict=True)]

    def identity(self, ids: str) -> Identity:
        known = [part.identity(ids) for part in self.parts]
        sample = hashlib.blake2b(repr([one["sample"] for one in known]).encode(), digest_size=8)
        lengths = [one["lengths"] for one in known]
        return {
            "sample": sample.hexdigest(),
            "lengths": None if None in lengths else zlib.crc32(repr(lengths).encode()),
        }


def _join(parts: Sequence[Lengths]) -> Lengths:
    longest = np.concatenate([part.longest for part in parts])
    if all(isinstance(part.sequences, int) for part in parts):
        return Lengths(longest)
    return Lengths(longest, np.concatenate([np.broadcast_arrays(*part)[1] for part in parts]))


def _completed(rows: list[Row], names: Sequence[str]) -> list[Row]:
    if not names:
        return rows
    return [
        {**row, **{n: _IMPLIED[n](np.size(row["input_ids"])) for n in names if n not in row}}
        for row in rows
    ]


class _Taken:
    """One batch: the rows taken from each part, and the indices that put them in batch order."""

    def __init__(self, parts: list[list[Row]], order: Numbers) -> None:
        self._parts, self._order = parts, order

    def rows(self, _numbers: Numbers) -> list[Row]:
        return self._in_order([row for part in self._parts for row in part])

    def in_place(self, _numbers: Numbers) -> InPlace | None:
        found = [rows.in_place() if isinstance(rows, ArrowRows) else None for rows in self._parts]
        if len(found) == 1 or not any(found):
            return found[0] if found else None
        parts: list[Part] = []
        tables: list[dict[str, int | list[Cell]]] = []
        for rows, one in zip(self._parts, found, strict=True):
            if one is not None:
                assert not isinstance(one[0], list)
                parts.append((one[0], one[1], []))
                tables.append(dict(one[2]))
            elif all(isinstance(row, Mapping) for row in rows):
                parts.append((None, self._order[:0], []))
                names = dict.fromkeys(name for row in rows for name in row)
                tables.append({name: [cell_of(row, name, None) for row in rows] for name in names})
            else:  # Only the collator knows the names of their fields.
                return None
        columns: list[tuple[str, int | list[Cell]]] = []
        for name in dict.fromkeys(name for table in tables for name in table):
            cells = [
                table[name] if name in table else [None] * len(rows)
                for table, rows in zip(tables, self._parts, strict=True)
            ]
            if len(lists := [own for own in cells if isinstance(own, list)]) == len(cells):
                columns.append((name, self._in_order([cell for own in lists for cell in own])))
                continue
            columns.append((name, len(parts[0][2])))
            for part, own in zip(parts, cells, strict=True):
                part[2].append(own)
        return parts, self._order, columns

    def _in_order(self, items: list[Row]) -> list[Row]:
        return [items[at] for at in self._order.tolist()]
