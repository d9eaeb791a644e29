"""Gives every rank as many steps, and as much work in each, so that none waits for the others."""

from __future__ import annotations

import heapq

import numpy as np

from fastcollate.loader.grouping import RowGroups
from fastcollate.loader.settings import Settings
from fastcollate.loader.shuffling import permutation
from fastcollate.sources.source import Numbers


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


def balanced(
    batches: RowGroups, sizes: Numbers, stages: Numbers, settings: Settings, epoch: int
) -> RowGroups:
    """Lets batches whose attention costs about the same share a step.

    `stages` has a number for each batch, and no batch moves before one with a lower number.
    """
    ranks = settings.world_size
    if settings.pack is None:
        costs = batches.reduced(np.maximum, sizes) ** 2 * np.diff(batches.offsets)
    else:
        costs = batches.reduced(np.add, sizes**2)
    steps = np.lexsort((-costs, stages)).reshape(-1, ranks)
    if settings.shuffle:
        steps = steps[permutation(len(steps), settings.seed, epoch, 1, len(batches))]
        steps = steps[np.argsort(stages[steps[:, 0]] + stages[steps[:, -1]], kind="stable")]
    # The ranks take turns at a step's dearest batch.
    turns = (np.arange(len(steps))[:, None] + np.arange(ranks)) % ranks
    return batches.reordered(np.take_along_axis(steps, turns, 1).ravel())
