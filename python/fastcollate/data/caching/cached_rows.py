"""A cache's table as the rows that it was made of."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from fastcollate.base.module_names import pickled_from_package
from fastcollate.base.protocols import Cell, Row
from fastcollate.collators.inputs.arrow_tables import ArrowSource
from fastcollate.data.caching import cache_format, decoding
from fastcollate.data.sources.source import Numbers, Source
from fastcollate.data.sources.tables import TableSource

_ROWS_AT_ONCE = 256


@pickled_from_package
class CachedRow(dict[str, Cell]):
    """A stored row. Code written for feature objects reads its fields as attributes."""

    def __getattr__(self, name: str) -> Cell:
        if name in self:
            return self[name]
        raise AttributeError(f"the row has no field {name!r}")

    def __setattr__(self, name: str, value: Cell) -> None:
        self[name] = value


@pickled_from_package
class CachedRows(Sequence[Row]):
    """The rows in a cache's file, decoded as they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        header, self.table = cache_format.read(path)
        self._form = header["form"]
        self._parts = self.table.to_batches()
        self._starts = np.cumsum([0, *map(len, self._parts)])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)

    def __repr__(self) -> str:
        return f"<{len(self)} rows of {self.table.column_names} in {self._path}>"

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: SupportsIndex | slice) -> Row:
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"row {number} of {len(self)}")
        return self._decode(self.table.slice(number % len(self), 1))[0]

    def __getitems__(self, numbers: Iterable[int]) -> list[Row]:
        """Several rows at once. torch's DataLoader looks for this name."""
        chosen: Numbers = np.fromiter(numbers, np.int64)
        if len(outside := chosen[(chosen < -len(self)) | (chosen >= len(self))]):
            raise IndexError(f"row {outside[0]} of {len(self)}")
        if len(chosen) == 0:
            return []
        chosen %= len(self)
        if len(self._parts) == 1:
            return self._decode(self.table.take(chosen))
        # pyarrow's `take` would first join all the parts, which copies the whole file.
        parts = np.searchsorted(self._starts, chosen, "right") - 1
        places = zip(parts.tolist(), (chosen - self._starts[parts]).tolist(), strict=True)
        rows = [self._parts[part].slice(row, 1) for part, row in places]
        return self._decode(pa.Table.from_batches(rows).combine_chunks())

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self._decode(self.table.slice(start, _ROWS_AT_ONCE))

    @cached_property
    def is_native(self) -> bool:
        """Whether our collators get the same batch from the table in place as from decoded rows."""
        return self._form[0] == "record" and all(map(decoding.is_native, self._form[1].values()))

    def _as_source(self, _fields: object) -> Source:
        return TableSource(_NativeSource(self)) if self.is_native else _DecodedSource(self)

    def _decode(self, table: pa.Table) -> list[Row]:
        rows: list[Row] = []
        for batch in table.to_batches():
            if self._form[0] == "record":
                rows += map(CachedRow, decoding.decode(batch.to_struct_array(), self._form))
            else:
                rows += decoding.decode(batch.column(0), self._form)
        return rows


class _DecodedSource(TableSource):
    """Decodes rows whose arrays or dicts Arrow would alter. Lengths still come from the offsets."""

    def __init__(self, rows: CachedRows) -> None:
        super().__init__(ArrowSource(rows.table))
        self._rows = rows

    def take(self, numbers: Numbers) -> list[Row]:
        return self._rows.__getitems__(numbers)


class _NativeSource(ArrowSource):
    """Lets our collators read in place. Others get decoded rows, with attributes and tuples."""

    def __init__(self, rows: CachedRows) -> None:
        super().__init__(rows.table)
        self._rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rows,)

    def rows(self, numbers: Numbers) -> list[Row]:
        return self._rows.__getitems__(numbers)
