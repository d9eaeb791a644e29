"""Plans one window of a stream, as if it were a dataset."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastcollate.loader import state as stored
from fastcollate.loader.grouping import RowGroups, group, is_within_budget
from fastcollate.loader.settings import Settings
from fastcollate.loader.widths import Sizer
from fastcollate.sources.identity import identify
from fastcollate.sources.indexed import IndexedSource
from fastcollate.sources.source import Identity, Numbers
from fastcollate.sources.windows import Window, counting_rows_from


class Undercounted(NamedTuple):
    """A window's units with added tokens counted once in a row, and what replanning them takes."""

    units: RowGroups
    sizes: Numbers
    settings: Settings
    epoch: int


@dataclass(eq=False)
class PlannedWindow:
    window: Window
    # Packs, batches within a budget, or single rows. Only the stream's end splits one.
    units: RowGroups
    # The units by the ids alone, as the first release planned them, if they exceed the budget.
    old_units: RowGroups | None
    ids: str
    # An earlier release's plan, if it exceeds the budget, and how many of `units` are from it.
    undercounted: Undercounted | None = None
    undercounted_units: int = 0

    @classmethod
    def of(cls, window: Window, sizer: Sizer, epoch: int) -> PlannedWindow:
        with counting_rows_from(window.first):
            sizes = sizer.sizes(IndexedSource(window.rows, sizer.needs.fields))
        settings, budget, count = sizer.settings, sizer.settings.max_tokens, len(window.rows)
        if budget is None:
            settings = replace(settings, batch_size=1)
        ids = sizer.needs.ids
        if sizes is None:
            return cls(window, group(count, None, settings, epoch, window.number), None, ids)
        old_sizes = sizes.of_ids if sizes.undercounted is None else sizes.undercounted
        units = group(count, old_sizes, settings, epoch, window.number)
        if old_sizes is sizes.widest or is_within_budget(units, sizes.widest, settings):
            return cls(window, units, None, ids)
        bounded = group(count, sizes.widest, settings, epoch, window.number)
        if sizes.undercounted is None:
            return cls(window, bounded, units, ids)
        return cls(window, bounded, None, ids, Undercounted(units, sizes.widest, settings, epoch))

    def after_undercounted(self, used: int) -> PlannedWindow:
        """The first `used` units of the undercounted plan, and then a new plan for the rest."""
        if self.undercounted is None:
            return self
        old, sizes, settings, epoch = self.undercounted
        offsets = old.offsets[: used + 1]
        given, left = old.rows[: offsets[-1]], np.sort(old.rows[offsets[-1] :])
        new = group(len(left), sizes[left], settings, epoch, self.window.number)
        rows = np.concatenate([given, left[new.rows]])
        units = RowGroups(rows, np.concatenate([offsets, new.offsets[1:] + len(given)]))
        return replace(self, units=units, undercounted_units=len(offsets) - 1)

    @property
    def is_on_old_plan(self) -> bool:
        return self.units is self.old_units

    @cached_property
    def identity(self) -> Identity:
        # Thinned, since it is taken anew in every window.
        return identify(IndexedSource(self.window.rows), self.ids, is_stored=True, thin=True)

    def order(self, used: int) -> int:
        return zlib.crc32(b"%d,%d" % (self.window.number, used), self.units.checksum)

    def resumed(self, state: Mapping[str, Any]) -> PlannedWindow | None:
        """The window as it was planned when `state` was saved in it; `None` if it is another."""
        # The first release did not thin the sample.
        if not stored.has_data(state, self.identity) and not stored.has_data(
            state, IndexedSource(self.window.rows).identity(self.ids)
        ):
            return None
        used, undercounted = state["stream"]["used"], state["stream"].get("undercounted")
        own = self.after_undercounted(undercounted) if undercounted else self
        for plan in (own, replace(self, units=self.old_units or self.units)):
            if stored.has_order(state, plan.order(used)):
                return plan
        if self.undercounted is not None:
            old = replace(self, units=self.undercounted.units)
            if stored.has_order(state, old.order(used)):
                return self.after_undercounted(used)
        return self if state["data"] is None else None
