"""Stacks rows that already have one shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from fastcollate import _native, frameworks
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Cell, Columns, Framework, Rows
from fastcollate.collators.shared.collator import Collator
from fastcollate.collators.shared.pad_options import field_names
from fastcollate.collators.shared.reporter import Reporter
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.frameworks.batch import Batch

_PAD_FIRST = "pad the rows, or use DataCollatorWithPadding"
_IGNORE_PADDING = (
    "Set those labels to -100, or use DataCollatorForSeq2Seq(tokenizer, remove_padding=True)"
)


def default_data_collator(
    features: Rows,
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
    stacked = _stack(features, columns, framework, keep_strings, Reporter())
    return frameworks.deliver(stacked, framework)


def torch_default_data_collator(features: Rows) -> Batch:
    """`default_data_collator` for torch.

    >>> import torch
    >>> torch_default_data_collator([{"x": [1, 2]}]).x
    tensor([[1, 2]])
    """
    return default_data_collator(features, "pt")


def numpy_default_data_collator(features: Rows) -> Batch:
    """`default_data_collator` for NumPy.

    >>> numpy_default_data_collator([{"x": [1, 2]}]).x
    array([[1, 2]])
    """
    return default_data_collator(features, "np")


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

    def _collator_spec(self) -> CollatorSpec:
        return CollatorSpec("stacked", fields=self.columns)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        return _stack(rows, self.columns, framework, self.keep_strings, self)


def _stack(
    rows: Rows,
    fields: Sequence[str] | None,
    framework: Framework,
    strings: bool,
    reporter: Reporter,
) -> Columns:
    names = None if fields is None else field_names(fields)
    placed = _native.stack(rows, names, framework, bool(strings), _PAD_FIRST)
    if (notes := placed.notes) is not None:
        reporter._report_padding(notes, _IGNORE_PADDING)
    columns = placed.columns
    # Rust leaves a column as a list if its arrays or tensors are on a GPU, or have a dtype that
    # Rust lacks. Such columns are stacked here.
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


def _of_one_shape(name: str, cells: list[Cell]) -> list[Cell]:
    for row, cell in enumerate(cells):
        if np.shape(cell) != np.shape(cells[0]):
            found, first = tuple(np.shape(cell)), tuple(np.shape(cells[0]))
            raise RowError(f"shape {found}, but row 0 has {first}; {_PAD_FIRST}", row, name)
    return cells
