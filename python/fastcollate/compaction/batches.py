"""Reads a collated batch: how much of it is waste, and a few of its rows to try ways on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from fastcollate.compaction.sparse import IGNORED, MOST_LABELLED
from fastcollate.compaction.ways import Way
from fastcollate.protocols import Column, Columns

# Rows that share only a BOS and a word or two give no reason to check the way.
_LEAST_PREFIX = 4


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
        masks = list(attention_masks(batch))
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


def attention_masks(batch: Mapping[str, Column]) -> Iterator[Tensor]:
    """Those that mark padding, of every group of columns."""
    for name, column in batch.items():
        if isinstance(column, Mapping):
            yield from attention_masks(column)
        elif str(name).endswith("attention_mask") and getattr(column, "ndim", 0) in (2, 3):
            yield column


def ways_with_work(batch: Mapping[str, Column], has_decoder: bool) -> set[Way]:
    """A way can be checked only on a batch that has its kind of waste."""
    waste, ids, mask = (
        Waste.of(batch, has_decoder),
        batch.get("input_ids"),
        batch.get("attention_mask"),
    )
    found: set[Way] = {"split", "join"} if waste.padding else set()
    if 0 < waste.labelled <= MOST_LABELLED * waste.outputs:
        found.add("sparse")
    if isinstance(ids, Tensor) and ids.ndim == 2 and ids.shape[1] >= _LEAST_PREFIX:
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            ids = ids[mask[:, :_LEAST_PREFIX].bool().all(1)]
        if any(a == b for a, b in combinations(ids[:64, :_LEAST_PREFIX].tolist(), 2)):
            found.add("prefix")
    return found


def few_rows(batch: Columns) -> Columns:
    """The longest row, the shortest, and their partners if the batch is trl's two halves."""
    mask = next(attention_masks(batch), batch.get("input_ids"))
    if not isinstance(mask, Tensor) or mask.ndim < 2 or len(mask) <= 4:
        return batch
    lengths, count = mask.flatten(1).count_nonzero(1), len(mask)
    period = count if count % 2 else count // 2
    wanted = (int(lengths.argmax()) % period, int(lengths.argmin()) % period, 0, 1)
    first = sorted(list(dict.fromkeys(wanted))[: 3 if count % 2 else 2])
    rows = {
        period: first,
        count: [row + start for start in range(0, count, period) for row in first],
    }

    def take(column: Column) -> Column:
        if isinstance(column, list) and len(column) in rows:
            return [column[row] for row in rows[len(column)]]
        if not isinstance(column, Tensor) or column.shape[:1] in ((), (1,)):
            return column
        return column[rows[len(column)]]

    try:
        return mapped(batch, take)
    except KeyError:  # A column of another length, such as the patches of images.
        return batch


def mapped(batch: Mapping[str, Column], change: Callable[[Column], Column]) -> Columns:
    return {
        name: mapped(column, change) if isinstance(column, Mapping) else change(column)
        for name, column in batch.items()
    }


def on_device(batch: Mapping[str, Column], device: torch.device | str) -> Columns:
    return mapped(batch, lambda column: column.to(device) if torch.is_tensor(column) else column)
