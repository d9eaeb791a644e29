"""Takes a batch apart by columns, for collators that pad each part in its own way."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.collation.pad_options import PadOptions, Task
from fastcollate.sources.arrow import in_place
from fastcollate.sources.arrow_rows import PickedRows

# Stands in for the ids where columns have none to follow.
_NO_IDS = "no ids"


class Parts:
    """A batch's columns. Those in Arrow stay there."""

    def __init__(self, rows: Any, layout: PadOptions) -> None:
        self._arrow = in_place(rows)
        # Each column's cells, or its position among Arrow's numbers.
        self.columns: dict[str, Any]
        if self._arrow is None:
            self.columns = _native.columns(rows, layout.fields, layout.main)
            self._count = len(next(iter(self.columns.values()), ()))
        else:
            self.columns, self._count = dict(self._arrow[2]), len(self._arrow[1])
        if self._count == 0 and self.columns:
            raise ValueError("the batch has no rows")

    def batch(self, columns: Mapping[str, Any]) -> Any:
        """What the extension reads as a batch: any of `self.columns`, under any names."""
        if self._arrow is None:
            return columns
        return PickedRows((*self._arrow[:2], list(columns.items())))

    def cells(self, name: str) -> list[Any]:
        return _native.columns(self.batch({name: self.columns[name]}), None, name)[name]

    def first(self, name: str) -> Any:
        column = self.columns[name]
        if self._arrow is None or not isinstance(column, int):
            return column[0]
        row = PickedRows((self._arrow[0], self._arrow[1][:1], [(name, column)]))
        return _native.columns(row, None, name)[name][0]

    def without_ids(
        self, columns: Mapping[str, Any], layout: PadOptions, framework: str, task: Task = "any"
    ) -> dict[str, Any]:
        """Collates columns that belong to no sequence: class labels, scores, strings."""
        if not columns:
            return {}
        layout = layout._replace(
            main=_NO_IDS, adds_mask=False, width=(True, None, None, 1), cut=None, fields=None
        )
        batch = self.batch({**columns, _NO_IDS: [()] * self._count})
        try:
            collated = _native.pad_columns(batch, layout, framework, task).columns
        except ValueError as error:
            unaligned = f" for 0 {_NO_IDS}; .*(?=pass pad_values)"
            error.args = (re.sub(unaligned, ", but the rows differ in shape; ", str(error)),)
            raise
        del collated[_NO_IDS]
        return collated


def depth(cell: Any) -> int:
    """A cell's number of axes, going by its first items."""
    found = 0
    # The extension refuses deeper cells, such as a list that holds itself.
    while found < 9 and (not hasattr(cell, "shape") or _is_ragged_array(cell)):
        if isinstance(cell, str | bytes | Mapping) or not hasattr(cell, "__len__"):
            return found
        found += 1
        cell = next(iter(cell), None)
    return found + len(getattr(cell, "shape", ()))


def _is_ragged_array(cell: Any) -> bool:
    """As the format "numpy" of `datasets` holds sequences of different lengths."""
    return isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim > 0
