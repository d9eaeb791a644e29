"""Plans the batches of all ranks for an epoch, or for its rest after the world size changed."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fastcollate.data.loader.grouping import RowGroups, group, in_batches, units
from fastcollate.data.loader.old_plans import EpochSizes, OldPlan
from fastcollate.data.loader.settings import Settings, StepsAtWorldSize
from fastcollate.data.mixture import Mixture
from fastcollate.data.shuffling import permutation
from fastcollate.data.sources.source import Numbers

_NONE = np.zeros(0, np.int64)


class Planner:
    def __init__(self, count: int, sizes: EpochSizes, mixture: Mixture | None) -> None:
        self._count, self._sizes, self._mixture = count, sizes, mixture

    def batches(
        self, settings: Settings, epoch: int, earlier: Sequence[StepsAtWorldSize], old: OldPlan
    ) -> RowGroups:
        """The batches after `earlier`: step after step, and within a step by rank."""
        # A mixture's rows are planned by their place in the epoch's draw. For other data, a row's
        # place is its index.
        rows, restarts, places = None, _NONE, None
        if self._mixture is not None:
            rows, restarts = self._mixture._draw(epoch, settings.seed if settings.shuffle else None)
        for number, now in enumerate([*(one.apply_to(settings) for one in earlier), settings]):
            if (sizes := self._sizes.after(earlier[:number], old)) is not None:
                sizes = _picked(_picked(sizes, rows), places)
            count = (
                len(places) if places is not None else self._count if rows is None else len(rows)
            )
            cuts = restarts if places is None else places.searchsorted(restarts)
            batches = self._dealt(count, sizes, cuts, now, epoch, number << 32)
            batches = RowGroups(_picked(places, batches.rows), batches.offsets)
            if number < len(earlier):
                places = np.sort(
                    batches.rows[batches.offsets[earlier[number].steps * now.world_size] :]
                )
        return RowGroups(_picked(rows, batches.rows), batches.offsets)

    def _dealt(
        self,
        count: int,
        sizes: Numbers | None,
        restarts: Numbers,
        settings: Settings,
        epoch: int,
        window: int,
    ) -> RowGroups:
        if self._mixture is None:
            batches = group(count, sizes, settings, epoch, window)
        elif sizes is None or count == 0:  # A mixture has shuffled its parts itself.
            batches = group(count, None, replace(settings, shuffle=False, repack=False), epoch)
        else:
            batches = in_batches(_units_between(restarts, sizes, settings, epoch, window), settings)
        batches = even_out(batches, settings.world_size, settings.drop_last)
        if not (settings.balance and settings.world_size > 1 and len(batches)):
            return batches
        assert sizes is not None
        ends = batches.rows[batches.offsets[:-1]], batches.rows[batches.offsets[1:] - 1]
        stages = restarts.searchsorted(ends, "right").sum(axis=0)
        return balanced(batches, sizes, stages, settings, epoch)


def _picked(values: Numbers | None, places: Numbers | None) -> Numbers:
    """`values[places]`, where `None` stands for all numbers in order."""
    if values is not None:
        return values if places is None else values[places]
    assert places is not None
    return places


def _units_between(
    restarts: Numbers, sizes: Numbers, settings: Settings, epoch: int, window: int
) -> RowGroups:
    """Groups a mixture's rows stretch by stretch, so that no part repeats a row too early."""
    rows, offsets = [], [np.zeros(1, np.int64)]
    cuts = np.unique([0, *restarts.tolist(), len(sizes)]).tolist()
    for number, (start, end) in enumerate(pairwise(cuts)):
        found = units(sizes[start:end], settings, epoch, window + number)
        if not settings.shuffle:
            # With the longest rows first, the parts would come one after another.
            middles = np.add.reduceat(found.rows, found.offsets[:-1]) / np.diff(found.offsets)
            found = found.reordered(middles.argsort(kind="stable"))
        rows.append(found.rows + start)
        offsets.append(found.offsets[1:] + start)
    return RowGroups(np.concatenate(rows), np.concatenate(offsets))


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
    # Each round, the batch with the largest parts is split once more. Ties go to the last batch.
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
    # The ranks take turns at a step's most costly batch.
    turns = (np.arange(len(steps))[:, None] + np.arange(ranks)) % ranks
    return batches.reordered(np.take_along_axis(steps, turns, 1).ravel())
