"""Plans the batches of all ranks for an epoch, or for what other ranks have left of one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fastcollate.loader.grouping import (
    RowGroups,
    group,
    in_batches,
    is_always_within_budget,
    is_any_plan_within_budget,
    units,
)
from fastcollate.loader.mixture import Mixture
from fastcollate.loader.settings import Settings, Stint, taken
from fastcollate.loader.sharding import balanced, even_out
from fastcollate.loader.widths import Sizes
from fastcollate.sources.source import Numbers

_NONE = np.zeros(0, np.int64)


class Planner:
    def __init__(
        self, count: int, sizes: Sizes | None, settings: Settings, mixture: Mixture | None
    ) -> None:
        self._count, self._sizes, self._mixture = count, sizes, mixture
        # The first release planned by the ids alone. That plan stands wherever it keeps the budget.
        self.has_old_plan = False
        if sizes is not None and sizes.widest is not sizes.of_ids:
            if mixture is not None:
                self._sizes = Sizes(sizes.widest, sizes.widest)
            else:
                self.has_old_plan = not is_always_within_budget(*sizes[:2], settings)
        # A later release counted added tokens once in a row. Its plan stands likewise.
        self._undercounted = None if sizes is None else sizes.undercounted
        self._keeps_undercounted = False
        if sizes is not None and (old := sizes.undercounted) is not None:
            if is_any_plan_within_budget(old, sizes.widest, settings):
                self._sizes, self._undercounted = Sizes(old, old), None
            elif mixture is None:
                self._keeps_undercounted = is_always_within_budget(old, sizes.widest, settings)

    @property
    def has_undercounted_plan(self) -> bool:
        """Whether the release that counted added tokens once in a row may have planned otherwise."""
        return self._undercounted is not None

    def batches(
        self,
        settings: Settings,
        epoch: int,
        earlier: Sequence[Stint],
        is_on_old_plan: bool,
        undercounted_steps: int,
    ) -> RowGroups:
        """Step after step, with each step's batches in the order of the ranks.

        The last three arguments are as in a `Position`.
        """
        # Rows are planned by their places in a mixture's epoch. Elsewhere these are their numbers.
        rows, restarts, places = None, _NONE, None
        if self._mixture is not None:
            rows, restarts = self._mixture._draw(epoch, settings.seed if settings.shuffle else None)
        for number, now in enumerate([*(stint.of(settings) for stint in earlier), settings]):
            sizes = None
            if self._sizes is not None:
                is_by_ids = number == 0 and (is_on_old_plan or not self.has_old_plan)
                sizes = self._sizes.of_ids if is_by_ids else self._sizes.widest
                is_kept = number == 0 and self._keeps_undercounted
                was_undercounted = taken(earlier[:number])[0] < undercounted_steps
                if self._undercounted is not None and (is_kept or was_undercounted):
                    sizes = self._undercounted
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
