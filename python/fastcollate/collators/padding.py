"""Pads rows to one width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native, frameworks
from fastcollate.collation import groups, own_pad
from fastcollate.collation.base import move_last
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import PadValues
from fastcollate.collation.padder import PaddingCollator
from fastcollate.frameworks.batch import Batch
from fastcollate.padding import pad_as_given


@dataclass
class DataCollatorWithPadding(PaddingCollator):
    """Pads `input_ids` and every per-token column. `label` or `label_ids` becomes `labels`.

    >>> collator = DataCollatorWithPadding(tokenizer, return_tensors="np")
    >>> collator([{"input_ids": [7, 8], "label": 1}, {"input_ids": [9], "label": 0}]).attention_mask
    array([[1, 1],
           [1, 0]])

    A row may hold several sequences, under prefixes or nested. Each gets its own width and mask:

    >>> row = {"query_input_ids": [7], "passage": {"input_ids": [8, 9]}}
    >>> batch = collator([row])
    >>> batch.query_attention_mask.tolist(), batch.passage.attention_mask.tolist()
    ([[1]], [[1, 1]])
    """

    tokenizer: Any
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str | None = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None

    def _call_for(self, return_tensors: Any, features: Any) -> Any:
        if return_tensors is not None:
            return super()._call_for(return_tensors, features)
        rows = list(features) if hasattr(features, "__next__") else features
        layout = self._layout()
        if groups.has_groups(rows, layout):
            return groups.as_lists(self._columns(rows, "np"))
        return _name_labels(pad_as_given(self.tokenizer, rows, layout, self._warn_once))

    def _finished_batch(self, rows: Any, framework: str) -> Batch:
        # The shortcut gives the same batch as the general way, or none.
        if type(rows) is list and not own_pad.is_overridden(self.tokenizer):
            layout, wrap = self._layout(), frameworks.wrapper(framework)
            batch = _native.pad_usual(rows, layout, framework, wrap, Batch)
            if batch is not None:
                frameworks.introduce()
                return batch
        return super()._finished_batch(rows, framework)

    def _needs(self) -> Needs:
        return replace(super()._needs(), has_groups=True)

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        layout, warn = self._layout(), self._warn_once
        return _name_labels(groups.pad_sequences(self.tokenizer, rows, layout, framework, warn))


def _name_labels(columns: dict[str, Any]) -> dict[str, Any]:
    move_last(columns, "label", "labels")
    move_last(columns, "label_ids", "labels")
    return columns
