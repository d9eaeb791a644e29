"""Joins rows into one sequence, with no padding."""

from __future__ import annotations

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fastcollate import _native
from fastcollate.collators.causal import PROMPT_MASKS, prompt_notice
from fastcollate.collators.default import DefaultDataCollator


@dataclass
class DataCollatorWithFlattening(DefaultDataCollator):
    """Joins the rows into shape (1, tokens), with the columns that keep them apart in attention.

    >>> batch = DataCollatorWithFlattening("np")([{"input_ids": [7, 8]}, {"input_ids": [9, 5]}])
    >>> batch.labels.tolist(), batch.position_ids.tolist()
    ([[-100, 8, -100, 5]], [[0, 1, 0, 1]])
    """

    _: KW_ONLY
    return_position_ids: bool = True
    separator_id: int = -100
    return_flash_attn_kwargs: bool = False
    return_seq_idx: bool = False
    position_ids_start: int = 0
    loss_mask: str | None = None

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

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        columns, given = _native.flatten(rows, self, framework, self.separator_id)
        if self.loss_mask is None:
            for name in PROMPT_MASKS:
                if name in given:
                    self._warn_once(name, prompt_notice(name))
        return columns
