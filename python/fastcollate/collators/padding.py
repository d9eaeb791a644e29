"""Pads rows to one width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from fastcollate.base.protocols import Columns, Framework, PadValues, Rows, Tokenizer
from fastcollate.collators.pad_functions import pad_as_given
from fastcollate.collators.shared import groups
from fastcollate.collators.shared.pad_options import Padding
from fastcollate.collators.shared.padder import PaddingCollator
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.frameworks.batch import Batch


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

    tokenizer: Tokenizer
    padding: Padding = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str | None = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()

    def _call_for(self, return_tensors: object, features: Rows) -> Batch | Columns:
        if return_tensors is not None:
            batch: Batch = super()._call_for(return_tensors, features)
            return batch
        rows = list(features) if isinstance(features, Iterator) else features
        options = self._pad_options()
        if groups.has_groups(rows, options):
            return groups.as_lists(self._columns(rows, "np"))
        return _name_labels(pad_as_given(self.tokenizer, rows, options, self))

    def _collator_spec(self) -> CollatorSpec:
        return replace(super()._collator_spec(), has_groups=True)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        options = self._pad_options()
        return _name_labels(groups.pad_sequences(self.tokenizer, rows, options, framework, self))


def _name_labels(columns: Columns) -> Columns:
    for name in ("label", "label_ids"):
        if name in columns:
            columns["labels"] = columns.pop(name)
    return columns
