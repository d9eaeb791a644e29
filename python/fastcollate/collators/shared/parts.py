"""Takes a batch apart by columns, for collators that pad each part in its own way."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fastcollate import _native
from fastcollate.base.protocols import Cell, Columns, Framework, Rows
from fastcollate.collators.inputs.arrow_rows import PickedRows
from fastcollate.collators.inputs.arrow_tables import in_place
from fastcollate.collators.shared.pad_options import ANY, LONGEST, PadOptions, Task


class Parts:
    """A batch's columns. Arrow columns are left in Arrow, and not converted to Python objects."""

    def __init__(self, rows: Rows, options: PadOptions) -> None:
        self._arrow = in_place(rows)
        # Each column's cells, or its position among the numeric Arrow columns.
        self.columns: Columns
        if self._arrow is None:
            self.columns = _native.columns(rows, options.fields, options.ids)
        else:
            self.columns = dict(self._arrow[2])
            if len(self._arrow[1]) == 0:
                raise ValueError("the batch has no rows")

    def batch(self, columns: Columns) -> Rows:
        """Makes a batch for the extension from any of `self.columns`, under any names."""
        if self._arrow is None:
            return columns
        return PickedRows((*self._arrow[:2], list(columns.items())))

    def cells(self, name: str) -> list[Cell]:
        return _native.columns(self.batch({name: self.columns[name]}), None, name)[name]

    def first(self, name: str) -> Cell:
        column = self.columns[name]
        if self._arrow is None or not isinstance(column, int):
            return column[0]
        row = PickedRows((self._arrow[0], self._arrow[1][:1], [(name, column)]))
        return _native.columns(row, None, name)[name][0]

    def without_ids(
        self, columns: Columns, options: PadOptions, framework: Framework, task: Task = ANY
    ) -> _native.Placed:
        """Collates columns that belong to no sequence: class labels, scores, strings."""
        if not columns:
            return _native.Placed({})
        options = options._replace(adds_mask=False, width=LONGEST, cut=None, fields=None)
        return _native.place_without_ids(self.batch(columns), options, framework, task, None)


def depth(cell: Cell) -> int:
    """A cell's number of axes, going by its first items."""
    found = 0
    # The extension refuses deeper cells, such as a list that holds itself.
    while found < 9 and (not hasattr(cell, "shape") or _is_ragged_array(cell)):
        if isinstance(cell, str | bytes | Mapping) or not hasattr(cell, "__len__"):
            return found
        found += 1
        cell = next(iter(cell), None)
    return found + len(getattr(cell, "shape", ()))


def _is_ragged_array(cell: Cell) -> bool:
    """Whether `cell` is an object array, which is how `datasets` gives ragged lists to NumPy."""
    return isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim > 0
