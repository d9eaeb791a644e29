"""Stacks rows that already have one shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fastcollate import _native, frameworks
from fastcollate.collation.base import Collator
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import field_names
from fastcollate.frameworks.batch import Batch


def default_data_collator(
    features: Any,
    return_tensors: str = "pt",
    *,
    keep_strings: bool = False,
    columns: Sequence[str] | None = None,
) -> Batch:
    """Stacks each column. `label` or `label_ids` becomes `labels`; strings and `None` are dropped.

    >>> default_data_collator([{"x": [1, 2], "label": 0}, {"x": [3, 4], "label": 1}], "np").labels
    array([0, 1])
    """
    framework = frameworks.name_of(return_tensors)
    return frameworks.deliver(_stack(features, columns, framework, keep_strings), framework)


@dataclass
class DefaultDataCollator(Collator):
    """`default_data_collator` as an object.

    >>> DefaultDataCollator("np", columns=("x", "label"))([([1, 2], 0), ([3, 4], 1)]).x
    array([[1, 2],
           [3, 4]])
    """

    return_tensors: str = "pt"
    _: KW_ONLY
    keep_strings: bool = False
    columns: Sequence[str] | None = None

    def _needs(self) -> Needs:
        return Needs("stacked", fields=self.columns)

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        return _stack(rows, self.columns, framework, self.keep_strings)


def _stack(
    rows: Any, fields: Sequence[str] | None, framework: str, strings: bool
) -> dict[str, Any]:
    columns = _native.stack(
        rows, None if fields is None else field_names(fields), framework, bool(strings)
    )
    # Rust hands back the arrays and tensors that it has no type for, or that are on a GPU.
    for name, cells in columns.items():
        if type(cells) is not list or not hasattr(cells[0], "dtype"):
            continue
        if isinstance(cells[0], np.ndarray | np.generic):
            if cells[0].dtype.kind == "c" or (framework == "np" and not isinstance(cells[0], str)):
                columns[name] = np.stack(_of_one_shape(name, cells))
        elif framework == "pt":
            import torch

            columns[name] = torch.stack(list(map(torch.as_tensor, _of_one_shape(name, cells))))
    return columns


def _of_one_shape(name: str, cells: list[Any]) -> list[Any]:
    for row, cell in enumerate(cells):
        if np.shape(cell) != np.shape(cells[0]):
            raise ValueError(
                f"row {row}, column {name!r}: shape {tuple(np.shape(cell))}, but row 0 has "
                f"{tuple(np.shape(cells[0]))}; pad the rows, or use DataCollatorWithPadding"
            )
    return cells
