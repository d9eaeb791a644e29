"""Joins rows into one sequence, with no padding."""

from __future__ import annotations

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from fastcollate import _native
from fastcollate.collation.causal import PROMPT_MASKS, prompt_notice
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import field_names
from fastcollate.collators.default import DefaultDataCollator
from fastcollate.options import count


@dataclass
class DataCollatorWithFlattening(DefaultDataCollator):
    """Joins the rows into shape (1, tokens), with the columns that keep them apart in attention.

    >>> batch = DataCollatorWithFlattening("np")([{"input_ids": [7, 8]}, {"input_ids": [9, 5]}])
    >>> batch.labels.tolist(), batch.position_ids.tolist()
    ([[-100, 8, -100, 5]], [[0, 1, 0, 1]])

    A row may be a pack of several documents, marked by `seq_lengths` or by `position_ids` that
    restart. With a `capacity`, each pack is padded to it on a line of its own:

    >>> packs = [{"input_ids": [7, 8, 9], "seq_lengths": [2, 1]}] * 2
    >>> DataCollatorWithFlattening("np", capacity=4, return_segment_ids=True)(packs).segment_ids
    array([[1, 1, 2, 0],
           [1, 1, 2, 0]], dtype=int32)

    Beyond transformers' arguments:
        loss_mask: A column that is 0 where the labels are to be -100.
        block_mask: `"causal"` or `"bidirectional"` adds an additive float32 `attention_mask` of
            shape (lines, 1, width, width), which keeps documents apart without flash attention.
        capacity: The width of the batch. Rows that are not packs fill the lines in order.
        pad_token_id: The id that fills a line up to `capacity`. No document sees it.
        return_segment_ids: Adds `segment_ids`: each line's documents from 1, and padding as 0.
    """

    _: KW_ONLY
    return_position_ids: bool = True
    separator_id: int = -100
    return_flash_attn_kwargs: bool = False
    return_seq_idx: bool = False
    position_ids_start: int = 0
    loss_mask: str | None = None
    block_mask: Literal["causal", "bidirectional"] | None = None
    capacity: int | None = None
    pad_token_id: int | None = 0
    return_segment_ids: bool = False

    def __call__(
        self, features: Any, return_tensors: str | None = None, separator_id: int | None = None
    ) -> Any:
        if separator_id is None:
            return super().__call__(features, return_tensors)
        # A copy, since other threads may be using this collator. It shares the warnings given.
        vars(self).setdefault("_warned", set())
        other = copy.copy(self)
        other.separator_id = separator_id
        return super(DataCollatorWithFlattening, other).__call__(features, return_tensors)

    def _needs(self) -> Needs:
        capacity = None if self.capacity is None else count("capacity", self.capacity)
        return Needs(
            "packed",
            fields=self.columns,
            width=(True, capacity, None, 1),
            reads_packs=True,
            objective="causal",
        )

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        if self.block_mask not in (None, "causal", "bidirectional"):
            raise ValueError(
                f"block_mask must be 'causal', 'bidirectional' or None, not {self.block_mask!r}"
            )
        is_causal = None if self.block_mask is None else self.block_mask == "causal"
        capacity = None if self.capacity is None else count("capacity", self.capacity)
        fields = None if self.columns is None else field_names(self.columns)
        columns, given = _native.flatten(rows, self, fields, framework, capacity, is_causal)
        if self.loss_mask is None:
            for name in PROMPT_MASKS:
                if name in given:
                    self._warn_once(name, prompt_notice(name))
        return columns
