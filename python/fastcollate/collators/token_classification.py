"""Pads rows that have a label for each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from fastcollate.base.protocols import Columns, Framework, PadValues, Rows, Tokenizer
from fastcollate.collators.shared import joining
from fastcollate.collators.shared.collator import move_last
from fastcollate.collators.shared.packed import Packed, checked
from fastcollate.collators.shared.pad_options import Padding, task_with_labels
from fastcollate.collators.shared.padder import PaddingCollator, place


@dataclass
class DataCollatorForTokenClassification(PaddingCollator):
    """Pads the ids, and `labels` (or `label`) beside them.

    >>> collator = DataCollatorForTokenClassification(tokenizer, return_tensors="np")
    >>> rows = [{"input_ids": [7, 8], "labels": [1, 2]}, {"input_ids": [9], "labels": [3]}]
    >>> collator(rows).labels.tolist()
    [[1, 2], [3, -100]]
    """

    tokenizer: Tokenizer
    padding: Padding = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()
    layout: Packed | None = None

    def _packed_layout(self) -> Packed | None:
        return None if self.layout is None else checked(self.layout)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        task = task_with_labels("per token", self.label_pad_token_id, self.layout is not None)
        placed = place(self.tokenizer, rows, self._pad_options(), framework, self, task)
        columns = placed.columns
        # For TensorFlow, transformers 4.57 leaves the labels where the rows have them.
        if framework != "tf":
            move_last(columns, "label" if "label" in columns else "labels")
        if self.layout is not None:
            joining.add_boundaries(placed, self.layout, framework)
        return columns
