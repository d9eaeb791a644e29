"""Plans a stream's batches: groups the rows of each window, and deals the groups to the ranks."""

from __future__ import annotations

import sys
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastcollate.base.protocols import Row
from fastcollate.data.loader import saved_state as stored
from fastcollate.data.loader.grouping import RowGroups, group
from fastcollate.data.loader.old_plans import OldWindowPlan, plan_window
from fastcollate.data.loader.planner import even_out
from fastcollate.data.loader.settings import Settings
from fastcollate.data.loader.sizes import Sizer
from fastcollate.data.sources.identity import identify
from fastcollate.data.sources.indexed import IndexedSource
from fastcollate.data.sources.source import Identity
from fastcollate.data.sources.stream_windows import Window, counting_rows_from

# Rows left over are counted no further than this, since a stream may be endless.
_MOST_COUNTED = 10_000

# Rows, each with its number in the stream.
Numbered = list[tuple[int, Row]]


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


class RankBatch(NamedTuple):
    """One rank's rows for a step. After it, all ranks have had `used` units of `plan`."""

    rows: Numbered
    plan: PlannedWindow
    used: int


class WindowBatches(NamedTuple):
    """The batches that a window completed, and how many rows the stream's end left unbatched."""

    batches: list[RankBatch]
    left_over: int = 0


class LeftOver(NamedTuple):
    rows: int
    is_exact: bool


def units_in_batch(settings: Settings) -> int:
    return 1 if settings.max_tokens is not None else settings.batch_size or 1


def shard(
    plans: Iterable[PlannedWindow], used: int, settings: Settings, rank: int
) -> Iterator[WindowBatches]:
    """Yields this rank's batches for each window, skipping the first window's `used` units.

    Units that don't fill a step wait for the next window's, so only the last step is short.
    """
    size = units_in_batch(settings)
    waiting: list[Numbered] = []
    plan = None
    for plan in plans:
        window = plan.window
        order, offsets = plan.units.rows.tolist(), plan.units.offsets.tolist()
        batches = []
        for unit in range(used, len(plan.units)):
            numbers = order[offsets[unit] : offsets[unit + 1]]
            waiting.append([(window.first + at, window.rows[at]) for at in numbers])
            if len(waiting) == size * settings.world_size:
                mine = waiting[rank * size : (rank + 1) * size]
                batches.append(RankBatch([row for part in mine for row in part], plan, unit + 1))
                waiting = []
        used = 0
        yield WindowBatches(batches)
    if plan is None or not waiting:
        return
    rows = [row for part in waiting for row in part]
    if settings.drop_last or len(rows) < settings.world_size:
        yield WindowBatches([], len(rows))
        return
    starts = np.cumsum([0, *map(len, waiting)])[:-1:size]
    units = RowGroups(np.arange(len(rows), dtype=np.int64), np.append(starts, len(rows)))
    last = even_out(units, settings.world_size, drop_last=False)[rank]
    yield WindowBatches([RankBatch([rows[at] for at in last.tolist()], plan, len(plan.units))])


def steps_of_shared_stream(
    windows: Iterator[WindowBatches],
) -> Generator[RankBatch, None, LeftOver]:
    """Yields the batches when all ranks read the same stream, and so reach its end together."""
    left_over = 0
    for batches, rows in windows:
        yield from batches
        left_over += rows
    return LeftOver(left_over, True)


def steps_of_own_streams(windows: Iterator[WindowBatches]) -> Generator[RankBatch, None, LeftOver]:
    """Yields the batches when each rank has its own shard, and stops when any rank runs out.

    The ranks take as many steps as all of them have ready, and then exchange their counts again.
    """
    ready: deque[RankBatch] = deque()
    left_over = 0
    while True:
        while not ready and (window := next(windows, None)):
            ready.extend(window.batches)
            left_over += window.left_over
        if (steps := min(_all_gather(len(ready)))) == 0:
            break
        for _ in range(steps):
            yield ready.popleft()
    left_over += sum(len(batch.rows) for batch in ready)
    while (window := next(windows, None)) and left_over <= _MOST_COUNTED:
        left_over += window.left_over + sum(len(batch.rows) for batch in window.batches)
    counts, ends = zip(*_all_gather((left_over, window is None)), strict=True)
    return LeftOver(sum(counts), all(ends))


def _all_gather(value: Any) -> list[Any]:
    distributed = sys.modules["torch.distributed"]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
