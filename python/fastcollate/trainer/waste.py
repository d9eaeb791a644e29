"""Counts a collated batch's padding and labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastcollate.compaction.batch import IGNORED
from fastcollate.protocols import Column


class Waste(NamedTuple):
    """Counts, which add up over batches."""

    positions: int = 0
    padding: int = 0
    # The positions that could have a label, the tokens among them, and those that have one.
    outputs: int = 0
    output_tokens: int = 0
    labelled: int = 0

    @classmethod
    def of(cls, batch: Mapping[str, Column], has_decoder: bool) -> Waste:
        masks = list(_attention_masks(batch))
        ids, labels = batch.get("input_ids"), batch.get("labels")
        if not masks and isinstance(ids, Tensor):
            masks = [torch.ones_like(ids)]
        labelled = batch.get("completion_mask")
        if isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point():
            is_per_token = has_decoder or labels.shape == getattr(ids, "shape", None)
            labelled = labels != IGNORED if is_per_token else None
        if has_decoder and labelled is not None and "decoder_attention_mask" not in batch:
            masks.append(labelled)
        positions = sum(mask.numel() for mask in masks)
        padding = sum(int((mask == 0).sum()) for mask in masks)
        if not isinstance(labelled, Tensor) or not masks:
            return cls(positions, padding)
        tokens = int(masks[-1 if has_decoder else 0].count_nonzero())
        return cls(positions, padding, labelled.numel(), tokens, int(labelled.count_nonzero()))


def _attention_masks(batch: Mapping[str, Column]) -> Iterator[Tensor]:
    """Those that mark padding, of every group of columns."""
    for name, column in batch.items():
        if isinstance(column, Mapping):
            yield from _attention_masks(column)
        elif str(name).endswith("attention_mask") and getattr(column, "ndim", 0) in (2, 3):
            yield column
