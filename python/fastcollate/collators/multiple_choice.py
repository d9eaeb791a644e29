"""Pads rows that have several sequences to choose from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native
from fastcollate.collation import own_pad
from fastcollate.collation.base import move_last
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import PadOptions, PadValues
from fastcollate.collation.padder import PaddingCollator, warn_of_ambiguous


@dataclass
class DataCollatorForMultipleChoice(PaddingCollator):
    """Pads every choice of every row to one width, giving (rows, choices, width).

    >>> collator = DataCollatorForMultipleChoice(tokenizer, return_tensors="np")
    >>> collator([{"input_ids": [[7, 8], [9]], "label": 1}]).input_ids.tolist()
    [[[7, 8], [9, 0]]]
    """

    tokenizer: Any
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None

    def _needs(self) -> Needs:
        return replace(super()._needs(), has_choices=True)

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        layout = self._layout()
        if own_pad.is_overridden(self.tokenizer):
            columns = self._pad_own_way(rows, layout, framework)
        else:
            padded = _native.pad_choices(rows, layout, framework)
            warn_of_ambiguous(padded, layout, self._warn_once)
            columns = padded.columns
        move_last(columns, "label" if "label" in columns else "labels", "labels")
        return columns

    def _pad_own_way(self, rows: Any, layout: PadOptions, framework: str) -> dict[str, Any]:
        given = _native.columns(rows, layout.fields, layout.main)
        nested = {
            name: cells
            for name, cells in given.items()
            if name == layout.main or getattr(cells[0], "ndim", isinstance(cells[0], list | tuple))
        }
        # Padding the ids and the per-row columns here checks the choices, and types the labels.
        flat = {name: cells for name, cells in given.items() if name not in nested}
        blank = layout._replace(pad_id=0, adds_mask=False)
        ids = {name: nested[name] for name in [layout.main] if name in nested}
        checked = _native.pad_choices(ids | flat, blank, framework).columns
        count = checked[layout.main].shape[1]
        for name, cells in nested.items():
            for row, cell in enumerate(cells):
                if len(cell) != count:
                    raise ValueError(f"row {row}, column {name!r}: {len(cell)} of {count} choices")
        choices = {name: [one for cell in cells for one in cell] for name, cells in nested.items()}
        padded = own_pad.pad_rows(self.tokenizer, choices, layout, framework, "any").columns
        grouped = {
            name: column.reshape(-1, count, *column.shape[1:] or [1])
            if hasattr(column, "shape")
            else given[name]
            for name, column in padded.items()
        }
        return grouped | {name: checked[name] for name in flat}
