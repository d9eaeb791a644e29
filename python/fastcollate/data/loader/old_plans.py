"""Finishes an epoch that was saved under an older way of planning batches.

A state holds a step and not its rows, so resuming must rebuild the plan that the step belongs to.
Two older plans can exceed the budget:

- The plan *by ids*, in states of version 1, ignores a row's other sequences. The rest of a resumed
  epoch keeps that plan, with a warning.
- The *undercounted* plan, in some states of version 2, counts a collator's added tokens once in a
  row and not in each document. The rest of a resumed epoch is planned again.

Where an older plan is within the budget it is still the plan, so that seeded runs keep their order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastcollate.base.errors import warn
from fastcollate.base.protocols import Array
from fastcollate.data.loader.grouping import RowGroups, units, width_classes
from fastcollate.data.loader.settings import Settings, StepsAtWorldSize, count_steps
from fastcollate.data.loader.sizes import Sizes
from fastcollate.data.sources.source import Numbers


class OldPlan(NamedTuple):
    """Which steps of a resumed epoch belong to an older plan. By default none do."""

    is_by_ids: bool = False
    undercounted_steps: int = 0


NO_OLD_PLAN = OldPlan()


class EpochSizes:
    """Chooses the row sizes that an epoch of a map-style dataset is planned with."""

    def __init__(self, sizes: Sizes | None, settings: Settings, is_mixture: bool) -> None:
        # Whether each older plan may differ from the current one.
        self.has_plan_by_ids = self.has_undercounted_plan = False
        self._keeps_undercounted = False
        if sizes is not None and sizes.widest is not sizes.of_ids:
            if is_mixture:  # Version 1 had no mixtures.
                sizes = Sizes(sizes.widest, sizes.widest)
            else:
                self.has_plan_by_ids = not _is_always_within_budget(*sizes[:2], settings)
        if sizes is not None and (old := sizes.undercounted) is not None:
            if _is_any_plan_within_budget(old, sizes.widest, settings):
                sizes = Sizes(old, old)
            else:
                self.has_undercounted_plan = True
                self._keeps_undercounted = not is_mixture and _is_always_within_budget(
                    old, sizes.widest, settings
                )
        self._sizes = sizes

    def after(self, earlier: Sequence[StepsAtWorldSize], old: OldPlan) -> Numbers | None:
        """The sizes for the steps after `earlier`; `None` if rows are batched by count."""
        if (sizes := self._sizes) is None:
            return None
        is_kept = self._keeps_undercounted and not earlier
        if self.has_undercounted_plan and (
            is_kept or count_steps(earlier) < old.undercounted_steps
        ):
            return sizes.undercounted
        is_by_ids = not earlier and (old.is_by_ids or not self.has_plan_by_ids)
        return sizes.of_ids if is_by_ids else sizes.widest

    def find_plan(
        self, saved: OldPlan, step: int, is_saved: Callable[[OldPlan], bool]
    ) -> tuple[OldPlan, bool] | None:
        """Finds the plan that a state was saved under; `None` if no plan matches.

        Also returns whether the whole plan is undercounted. `saved` is the plan that the state
        itself records, and `is_saved` compares a plan with the state's checksum.
        """
        if self.has_undercounted_plan and is_saved(undercounted_through(step)):
            return saved, True
        if is_saved(saved):
            return saved, False
        if self.has_plan_by_ids and is_saved(OldPlan(is_by_ids=True)):
            # An epoch that has not begun can take the current plan.
            return OldPlan(is_by_ids=step > 0), False
        return None


def undercounted_through(step: int) -> OldPlan:
    """An `OldPlan` in which every step up to and including `step` is undercounted."""
    return OldPlan(undercounted_steps=step + 1)


class OldWindowPlan(NamedTuple):
    """An older plan for one window of a stream, which exceeds the budget."""

    units: RowGroups
    is_undercounted: bool
    # Each row's true size, and the function that plans rows of given sizes.
    sizes: Numbers
    plan: Callable[[Numbers], RowGroups]

    def replanned_after(self, used: int) -> RowGroups:
        """The first `used` units of this plan, and then a current plan for the other rows."""
        offsets = self.units.offsets[: used + 1]
        given, left = self.units.rows[: offsets[-1]], np.sort(self.units.rows[offsets[-1] :])
        new = self.plan(self.sizes[left])
        rows = np.concatenate([given, left[new.rows]])
        return RowGroups(rows, np.concatenate([offsets, new.offsets[1:] + len(given)]))


def plan_window(
    sizes: Sizes, settings: Settings, plan: Callable[[Numbers], RowGroups]
) -> tuple[RowGroups, OldWindowPlan | None]:
    """A window's units, and the older plan if that had to be replaced."""
    old_sizes = sizes.of_ids if sizes.undercounted is None else sizes.undercounted
    old = plan(old_sizes)
    if old_sizes is sizes.widest or _is_within_budget(old, sizes.widest, settings):
        return old, None
    is_undercounted = sizes.undercounted is not None
    return plan(sizes.widest), OldWindowPlan(old, is_undercounted, sizes.widest, plan)


def warn_of_plan_by_ids(extent: str, max_tokens: int | None) -> None:
    warn(
        "the state was saved by a version that planned batches by the ids alone, and the rows have "
        f"longer sequences. To give each row once, the rest of this {extent} keeps that plan, so "
        f"its batches may exceed max_tokens={max_tokens}"
    )


def _is_within_budget(units: RowGroups, sizes: Numbers, settings: Settings) -> bool:
    """Whether every unit fits: each batch within `max_tokens`, or each pack within `pack`."""
    if settings.pack is not None:
        return bool((units.reduced(np.add, sizes) <= settings.pack).all())
    tokens = units.reduced(np.maximum, sizes) * np.diff(units.offsets)
    return bool((tokens <= settings.max_tokens).all())


def _is_always_within_budget(planned: Numbers, sizes: Numbers, settings: Settings) -> bool:
    """Whether a plan by the sizes `planned` fits the true `sizes` in every epoch."""
    if settings.repack:
        return _is_any_plan_within_budget(planned, sizes, settings)
    if settings.shuffle:
        # A shuffle may swap a row with any other of its width class or, in packs, of its length.
        classes: Array
        if settings.max_tokens is None:
            classes = np.unique(planned, return_inverse=True)[1]
        else:
            classes, *_ = width_classes(
                planned, settings.max_tokens, settings.batch_size or len(sizes)
            )
        largest = np.zeros(classes.max() + 1, np.int64)
        np.maximum.at(largest, classes, sizes)
        sizes = largest[classes]
    return _is_within_budget(units(planned, settings, 0, 0), sizes, settings)


def _is_any_plan_within_budget(planned: Numbers, sizes: Numbers, settings: Settings) -> bool:
    """Whether a plan by `planned` fits the true `sizes`, whichever rows it puts together."""
    if settings.pack is not None:
        most_rows = settings.pack // int(planned.min())
        return bool(np.sort(sizes)[-most_rows:].sum() <= settings.pack)
    assert settings.max_tokens is not None
    most_rows = settings.max_tokens // int(planned.min())
    most_rows = min(most_rows, settings.batch_size or most_rows)
    return most_rows * int(sizes.max()) <= settings.max_tokens
