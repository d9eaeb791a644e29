"""Plans one window of a stream, as if it were a dataset."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fastcollate.data.loader import saved_state as stored
from fastcollate.data.loader.grouping import RowGroups, group
from fastcollate.data.loader.old_plans import OldWindowPlan, plan_window
from fastcollate.data.loader.sizes import Sizer
from fastcollate.data.sources.identity import identify
from fastcollate.data.sources.indexed import IndexedSource
from fastcollate.data.sources.source import Identity
from fastcollate.data.sources.stream_windows import Window, counting_rows_from


@dataclass(eq=False)
class PlannedWindow:
    window: Window
    # Packs, batches within a budget, or single rows. Only the stream's end splits a unit.
    units: RowGroups
    # The name of the column of ids.
    ids: str
    old: OldWindowPlan | None = None
    # How many of `units` come from the undercounted plan.
    undercounted_units: int = 0

    @classmethod
    def of(cls, window: Window, sizer: Sizer, epoch: int) -> PlannedWindow:
        with counting_rows_from(window.first):
            sizes = sizer.sizes(IndexedSource(window.rows, sizer.spec.fields))
        settings, ids = sizer.settings, sizer.spec.ids
        if settings.max_tokens is None:
            settings = replace(settings, batch_size=1)
        if sizes is None:
            return cls(window, group(len(window.rows), None, settings, epoch, window.number), ids)
        units, old = plan_window(
            sizes, settings, lambda some: group(len(some), some, settings, epoch, window.number)
        )
        return cls(window, units, ids, old)

    def after_undercounted(self, used: int) -> PlannedWindow:
        """The window with its first `used` units from the undercounted plan, if it has one."""
        if not (used and self.old and self.old.is_undercounted):
            return self
        used = min(used, len(self.old.units))
        return replace(self, units=self.old.replanned_after(used), undercounted_units=used)

    @property
    def may_exceed_budget(self) -> bool:
        return self.old is not None and self.units is self.old.units

    @cached_property
    def identity(self) -> Identity:
        # Large cells are only sampled, since this is computed for every window.
        return identify(IndexedSource(self.window.rows), self.ids, is_stored=True, thin=True)

    def order(self, used: int) -> int:
        return zlib.crc32(b"%d,%d" % (self.window.number, used), self.units.checksum)

    def resumed(self, state: Mapping[str, Any]) -> PlannedWindow | None:
        """The window as it was planned when `state` was saved; `None` if it has other rows."""
        # A state of version 1 has a checksum of the whole sample, not of the thinned one.
        if not stored.has_data(state, self.identity) and not stored.has_data(
            state, IndexedSource(self.window.rows).identity(self.ids)
        ):
            return None
        used, undercounted = state["stream"]["used"], state["stream"].get("undercounted", 0)
        own = self.after_undercounted(undercounted)
        if stored.has_order(state, own.order(used)):
            return own
        if self.old is not None:
            old = replace(self, units=self.old.units)
            if stored.has_order(state, old.order(used)):
                return self.after_undercounted(used) if self.old.is_undercounted else old
        return self if state["data"] is None else None
