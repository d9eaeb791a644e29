"""Pads rows that have several sequences to choose from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Columns, Framework, PadValues, Rows, Tokenizer
from fastcollate.collators.shared import custom_pad
from fastcollate.collators.shared.collator import move_last
from fastcollate.collators.shared.pad_options import Padding, PadOptions
from fastcollate.collators.shared.padder import PaddingCollator, report
from fastcollate.collators.shared.spec import CollatorSpec


@dataclass
class DataCollatorForMultipleChoice(PaddingCollator):
    """Pads every choice of every row to one width, giving (rows, choices, width).

    >>> collator = DataCollatorForMultipleChoice(tokenizer, return_tensors="np")
    >>> collator([{"input_ids": [[7, 8], [9]], "label": 1}]).input_ids.tolist()
    [[[7, 8], [9, 0]]]
    """

    tokenizer: Tokenizer
    padding: Padding = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()

    def _collator_spec(self) -> CollatorSpec:
        return replace(super()._collator_spec(), has_choices=True)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        options = self._pad_options()
        if custom_pad.is_overridden(self.tokenizer):
            columns = self._pad_with_tokenizer(rows, options, framework)
        else:
            placed = _native.place_choices(rows, options, framework)
            report(placed, self.tokenizer, options, self)
            columns = placed.columns
        move_last(columns, "label" if "label" in columns else "labels", "labels")
        return columns

    def _pad_with_tokenizer(self, rows: Rows, options: PadOptions, framework: Framework) -> Columns:
        given = _native.columns(rows, options.fields, options.ids)
        nested = {
            name: cells
            for name, cells in given.items()
            if name == options.ids or getattr(cells[0], "ndim", isinstance(cells[0], list | tuple))
        }
        # Padding the ids and per-row columns ourselves validates the choices, and gives the labels
        # their dtype.
        flat = {name: cells for name, cells in given.items() if name not in nested}
        blank = options._replace(pad_id=0, adds_mask=False)
        ids = {name: nested[name] for name in [options.ids] if name in nested}
        checked = _native.place_choices(ids | flat, blank, framework).columns
        count = checked[options.ids].shape[1]
        for name, cells in nested.items():
            for row, cell in enumerate(cells):
                if len(cell) != count:
                    raise RowError(f"{len(cell)} of {count} choices", row, name)
        choices = {name: [one for cell in cells for one in cell] for name, cells in nested.items()}
        padded = custom_pad.pad_rows(self.tokenizer, choices, options, framework).columns
        grouped = {
            name: column.reshape(-1, count, *column.shape[1:] or [1])
            if hasattr(column, "shape")
            else given[name]
            for name, column in padded.items()
        }
        return grouped | {name: checked[name] for name in flat}
