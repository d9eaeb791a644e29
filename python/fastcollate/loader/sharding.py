"""Gives every rank the same number of steps. One that had fewer would leave the others waiting."""

from __future__ import annotations

import heapq

import numpy as np

from fastcollate.loader.grouping import RowGroups


def even_out(batches: RowGroups, world_size: int, drop_last: bool) -> RowGroups:
    """A multiple of `world_size` batches, by splitting the largest or by dropping the last."""
    if drop_last:
        return RowGroups(
            batches.rows, batches.offsets[: len(batches) // world_size * world_size + 1]
        )
    missing = -len(batches) % world_size
    if missing == 0:
        return batches
    if len(batches) + missing > len(batches.rows):
        raise ValueError(
            f"{len(batches.rows)} rows need {len(batches)} batches, and are too few to split into "
            f"the {len(batches) + missing} that {world_size} ranks need for equal steps; pass "
            "drop_last=True to drop the remainder, or allow larger batches"
        )
    sizes = np.diff(batches.offsets)
    largest = np.argsort(sizes, kind="stable")[-missing:].tolist()
    # The batch with the largest parts gets one more, and of equals the latest.
    heap = [(-float(sizes[number]), -number, 1) for number in largest]
    heapq.heapify(heap)
    for _ in range(missing):
        _, negated, parts = heap[0]
        heapq.heapreplace(heap, (-sizes[-negated] / (parts + 1), negated, parts + 1))
    cuts = [
        batches.offsets[-negated] + sizes[-negated] * np.arange(1, parts) // parts
        for _, negated, parts in heap
    ]
    return RowGroups(batches.rows, np.sort(np.concatenate([batches.offsets, *cuts])))
