"""Pads rows that have a label for each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fastcollate.collation.base import move_last
from fastcollate.collation.pad_options import PadValues
from fastcollate.collation.padder import PaddingCollator


@dataclass
class DataCollatorForTokenClassification(PaddingCollator):
    """Pads the ids, and `labels` (or `label`) beside them.

    >>> collator = DataCollatorForTokenClassification(tokenizer, return_tensors="np")
    >>> rows = [{"input_ids": [7, 8], "labels": [1, 2]}, {"input_ids": [9], "labels": [3]}]
    >>> collator(rows).labels.tolist()
    [[1, 2], [3, -100]]
    """

    tokenizer: Any
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        columns = self._padded_rows(rows, framework, "tagging", self.label_pad_token_id)
        # For TensorFlow, transformers 4.57 leaves the labels where the rows have them.
        if framework != "tf":
            move_last(columns, "label" if "label" in columns else "labels")
        return columns
