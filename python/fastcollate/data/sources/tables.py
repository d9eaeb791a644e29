"""The sources for Arrow tables and for `datasets.Dataset`, which are measured by their offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastcollate.base.protocols import Row
from fastcollate.collators.inputs.arrow_rows import ArrowRows
from fastcollate.collators.inputs.arrow_tables import ArrowSource, arrow_source, is_list
from fastcollate.data.sources.identity import identify
from fastcollate.data.sources.indexed import IndexedSource, measure_rows
from fastcollate.data.sources.source import Identity, Lengths, Numbers, Source, TokenColumn

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset


class TableSource:
    def __init__(self, arrow: ArrowSource) -> None:
        self._arrow = arrow

    def __len__(self) -> int:
        return len(self._arrow)

    def take(self, numbers: Numbers) -> list[Row]:
        # A sampler's indices need none of the checks that `ArrowSource.take` makes of a user's.
        return ArrowRows(self._arrow, np.ascontiguousarray(numbers, np.int64))

    def lengths(self, columns: Sequence[TokenColumn]) -> list[Lengths]:
        table, order = self._arrow._table, self._arrow._order
        return [
            _from_offsets(table, order, column) or measure_rows(self, [column])[0]
            for column in columns
        ]

    def identity(self, ids: str) -> Identity:
        return identify(self, ids, is_stored=True)


class FormattedSource:
    """Reads a `Dataset` in place or row by row, as its format allows. The format may change."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._opened: tuple[str, Source] | None = None

    def _current(self) -> Source:
        dataset = self._dataset
        # `set_format` and `set_transform` change a dataset in place, but renew its fingerprint.
        if self._opened is None or self._opened[0] != dataset._fingerprint:
            arrow = arrow_source(dataset)
            source = IndexedSource(dataset) if arrow is None else TableSource(arrow)
            self._opened = dataset._fingerprint, source
        return self._opened[1]

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, numbers: Numbers) -> list[Row]:
        return self._current().take(numbers)

    def lengths(self, columns: Sequence[TokenColumn]) -> list[Lengths]:
        return self._current().lengths(columns)

    def identity(self, ids: str) -> Identity:
        return self._current().identity(ids)


def _from_offsets(table: pa.Table, order: Numbers | None, column: TokenColumn) -> Lengths | None:
    """Reads a column's lengths from Arrow's offsets, or returns `None` if that is not possible.

    The cells must be lists of numbers (lists of such lists, for several sequences), with no nulls.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    name, *inside = column.path
    if name not in table.column_names:
        return None
    cells = table[name]
    for name in inside:
        if not pa.types.is_struct(cells.type) or cells.type.get_field_index(name) < 0:
            return None
        cells = pc.struct_field(cells, name)
    levels: list[Numbers] = []
    for level in range(1 + column.has_several_sequences):
        cells = pc.list_flatten(cells) if level else cells
        if not is_list(cells.type):
            return None
        levels.append(pc.list_value_length(cells).fill_null(-1).to_numpy().astype(np.int64))
    if not pa.types.is_primitive(cells.type.value_type):
        return None
    if column.has_several_sequences:
        sequences, lengths = levels
        if (sequences < 1).any() or (lengths < 0).any():
            return None
        levels = [np.maximum.reduceat(lengths, np.cumsum(sequences) - sequences), sequences]
    levels = [lengths if order is None else lengths[order] for lengths in levels]
    return None if (levels[0] < 0).any() else Lengths(*levels)
