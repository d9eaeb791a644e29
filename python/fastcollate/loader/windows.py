"""Plans one window of a stream, as if it were a dataset."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fastcollate.loader import state as stored
from fastcollate.loader.grouping import RowGroups, group, is_within_budget
from fastcollate.loader.widths import Sizer
from fastcollate.sources.identity import identify
from fastcollate.sources.indexed import IndexedSource
from fastcollate.sources.source import Identity
from fastcollate.sources.windows import Window, counting_rows_from


@dataclass(eq=False)
class PlannedWindow:
    window: Window
    # Packs, batches within a budget, or single rows. Only the stream's end splits one.
    units: RowGroups
    # The units by the ids alone, as the first release planned them, if they exceed the budget.
    old_units: RowGroups | None
    ids: str

    @classmethod
    def of(cls, window: Window, sizer: Sizer, epoch: int) -> PlannedWindow:
        with counting_rows_from(window.first):
            sizes = sizer.sizes(IndexedSource(window.rows, sizer.needs.fields))
        settings, budget, count = sizer.settings, sizer.settings.max_tokens, len(window.rows)
        if budget is None:
            settings = replace(settings, batch_size=1)
        units = group(count, sizes and sizes.of_ids, settings, epoch, window.number)
        if not (sizes and budget) or is_within_budget(units, sizes.widest, budget):
            return cls(window, units, None, sizer.needs.ids)
        bounded = group(count, sizes.widest, settings, epoch, window.number)
        return cls(window, bounded, units, sizer.needs.ids)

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
        for plan in (self, replace(self, units=self.old_units or self.units)):
            if stored.has_order(state, plan.order(state["stream"]["used"])):
                return plan
        return self if state["data"] is None else None
