"""One rank's batches of a stream, and its position among them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import Any

import numpy as np

from fastcollate.base.arguments import bounded, flag
from fastcollate.base.errors import warn
from fastcollate.base.protocols import CollateFn, Row
from fastcollate.base.ranks import distributed_if_initialized
from fastcollate.collators.inputs.row_fields import copy_of
from fastcollate.data.loader import saved_state as stored
from fastcollate.data.loader.old_plans import NO_OLD_PLAN, OldPlan, warn_of_plan_by_ids
from fastcollate.data.loader.position import Position, Step
from fastcollate.data.loader.read_ahead import ReadAhead
from fastcollate.data.loader.sampler import Sampler
from fastcollate.data.loader.settings import Settings, StepsAtWorldSize, count_batches, count_steps
from fastcollate.data.loader.sizes import Sizer
from fastcollate.data.loader.stream_plan import (
    LeftOver,
    PlannedWindow,
    shard,
    steps_of_own_streams,
    steps_of_shared_stream,
    units_in_batch,
)
from fastcollate.data.sources.source import Identity
from fastcollate.data.sources.stream_windows import WINDOW_ROWS, RowStream, window_size

# Rows that are neither sorted nor shuffled need not be held for long, and may be large.
_PLAIN_WINDOW_STEPS = 8


class StreamSampler(Sampler):
    """The sampler for a stream. Iterating over it gives lists of rows."""

    def __init__(
        self,
        data: Iterable[Row],
        collator: CollateFn,
        sizer: Sizer,
        rank: int,
        window: int | None,
        sharded: bool | None,
        replayed_plan: OldPlan = NO_OLD_PLAN,
    ) -> None:
        """`replayed_plan` is for a trainer, which resumes by reading epoch 0's batches again."""
        super().__init__(data, collator, sizer, rank)
        self._sizer, self._undercounted_steps = sizer, replayed_plan.undercounted_steps
        self._is_sharded = _is_sharded(data, sharded, self.settings.world_size)
        # The settings of the ranks that share this stream.
        ranks = 1 if self._is_sharded else self.settings.world_size
        self._sharing = dataclasses.replace(self.settings, world_size=ranks)
        if self.settings.balance:
            raise ValueError(
                "balance sorts a whole epoch's batches, so it can't serve a stream; leave it out"
            )
        self.window, self.sharded = window, sharded
        size = window_size("window", window, _default_window(self._sharing))
        self._stream = RowStream(data, size)

    def __len__(self) -> int:
        raise TypeError("a Loader over a stream has no len(); count its steps as you take them")

    def __iter__(self) -> Iterator[list[Row]]:
        with self.open_pass(uses_collator=True) as one:
            for step in self.remaining(one.position):
                rows = self.take(step)
                self.advance(one.position, step)
                yield rows
                one.take_over()

    def set_epoch(self, epoch: int) -> None:
        epoch = bounded("epoch", epoch, 0, bits=62)
        position = self._next_position() if epoch == self.position.epoch else Position(epoch)
        if position.start == 0:
            self._set_collator_epoch(epoch)
            position.loaded, position.earlier = None, ()
        self.reset(position)

    def state_dict(self) -> dict[str, Any]:
        position = self._position_to_save()
        last = position.last
        if last is None and position.loaded is not None:
            return copy.deepcopy(dict(position.loaded))
        data: Identity = {"sample": None, "lengths": None}
        order, stream = 0, None
        if last is not None:
            data, order, window = last.plan.identity, last.plan.order(last.used), last.plan.window
            source = copy.deepcopy(window.start)
            stream = {"window": window.number, "used": last.used, "source": source}
            if last.plan.undercounted_units:
                stream["undercounted"] = last.plan.undercounted_units
        collator = self._saved_collator_state()
        state = stored.write(position, self._described(), data, order, collator)
        return state | {"stream": stream}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position, last = stored.read(state, self._described() | self._window_of(state))
        stored.check_stream(state)
        stored.hand_over(position, last, self.settings)
        self._load_collator(state["collator"], position.epoch)
        position.loaded = copy.deepcopy(state)
        self.reset(position)

    def reset(self, position: Position) -> None:
        if position.loaded is not None:
            self._stream.size = position.loaded["settings"]["window"]
        super().reset(position)

    def _window_of(self, state: Any) -> dict[str, int]:
        """The window size to take from `state`, if any.

        The default size grows with the world size, but a resumed run keeps the size that it began
        with.
        """
        with suppress(KeyError, TypeError, ValueError):
            if self.window is None and not self._is_sharded and _is_plain(self.settings):
                return {"window": bounded("window", state["settings"]["window"], 1, bits=31)}
        return {}

    def _next_position(self) -> Position:
        old = self.position
        goes_on = old.reader is not None and self._stream.keeps_place
        position = old.resumed_at(old.step if goes_on else old.start)
        if goes_on:
            position.reader, position.last = old.reader, old.last
        # Reuses the rows that `next(iter(loader))` has buffered: a stream may not give them twice.
        elif old.reader and old.reader.can_start_again(old.start):
            position.reader = old.reader
        return position

    def remaining(self, position: Position) -> Iterator[Step]:
        if position.reader is None:
            steps = self._steps(position.epoch, position.start, position.loaded, position.earlier)
            position.reader = ReadAhead(steps, position.start)
        reader: ReadAhead = position.reader
        return reader.steps(position)

    def _steps(
        self,
        epoch: int,
        start: int,
        state: Mapping[str, Any] | None,
        earlier: Sequence[StepsAtWorldSize],
    ) -> Generator[Step, None, LeftOver]:
        # The rows before this one may be on an old plan.
        old_plan_end, used = 0, 0
        if state is None or state["stream"] is None:
            plans = self._plans(epoch, 0, None)
        else:
            plans, old_plan_end = self._resumed(state)
            used = state["stream"]["used"]
        if epoch == 0 and start < self._undercounted_steps:
            units = units_in_batch(self._sharing) * self._sharing.world_size
            plans = _undercounted_at_first(plans, used, (self._undercounted_steps - start) * units)
        windows = shard(plans, used, self._sharing, 0 if self._is_sharded else self.rank)
        batches = (steps_of_own_streams if self._is_sharded else steps_of_shared_stream)(windows)
        steps_before, batches_before = count_steps(earlier), count_batches(earlier)
        for number in count(start):
            try:
                held = next(batches)
            except StopIteration as end:
                left_over: LeftOver = end.value
                break
            rows = np.array([row for row, _ in held.rows], np.int64)
            batch = batches_before + (number - steps_before) * self.settings.world_size + self.rank
            yield Step(epoch, number, batch, rows, held.rows[0][0] < old_plan_end, held)
        return left_over

    def _plans(self, epoch: int, number: int, start: object) -> Iterator[PlannedWindow]:
        for window in self._stream.windows(epoch, number, start):
            yield PlannedWindow.of(window, self._sizer, epoch)

    def _resumed(self, state: Mapping[str, Any]) -> tuple[Iterator[PlannedWindow], int]:
        """The windows from the saved one on, and the row at which an older plan ends."""
        number, start = state["stream"]["window"], state["stream"]["source"]
        first = number * self._stream.size
        plans = self._plans(state["epoch"], number, start)
        plan = (found := next(plans, None)) and found.resumed(state)
        if plan is None and start is not None and self._stream.is_copied:
            warn(
                "the dataset's own state does not bring back the same rows, as after shuffle(), "
                f"whose buffer it omits; skipping {first:,} rows from the start instead. To "
                "resume at once, shuffle with the Loader only"
            )
            plans = self._plans(state["epoch"], number, None)
            plan = (found := next(plans, None)) and found.resumed(state)
        if plan is None:
            raise ValueError(
                f"the stream's rows from {first} on are not those that the state was saved at, or "
                "the state is damaged; if the stream's own state is inexact, set "
                "state['stream']['source'] = None, and if your rows are meant to vary, "
                "state['data'] = None"
            )
        if plan.may_exceed_budget:
            warn_of_plan_by_ids("window", self.settings.max_tokens)
        # `iter([plan])` frees the window once it is exhausted, where a bare list would keep it.
        return chain(
            iter([plan]), plans
        ), first + self._stream.size if plan.may_exceed_budget else 0

    def first_step(self) -> Step | None:
        position = self._next_position()
        if not self.position.is_open:
            self.position = position  # So that the next pass gets the rows that are read here.
        return next(self.remaining(position), None)

    def take(self, step: Step) -> list[Row]:
        return [copy_of(row) for _, row in step.held.rows]

    def advance(self, position: Position, step: Step) -> None:
        position.step, position.last = step.number + 1, step.held
        start = position.step if self._stream.keeps_place else position.start
        position.reader.forget(position.step, start)

    def _finish(self, position: Position) -> None:
        rows, is_exact = position.reader.left_over
        if rows and self.settings.world_size > 1:
            warn(
                f"epoch {position.epoch} ended on all ranks after {position.step} steps, and left "
                f"{'' if is_exact else 'more than '}{rows:,} of the rows over, since not every "
                "rank had another batch"
            )

    def _described(self) -> dict[str, Any]:
        stream = {"window": self._stream.size, "shard": self.rank if self._is_sharded else None}
        return {"rows": None, **dataclasses.asdict(self.settings), "mixture": None, **stream}


def _undercounted_at_first(
    plans: Iterator[PlannedWindow], used: int, units: int
) -> Iterator[PlannedWindow]:
    """Yields the windows, with the undercounted plan for the first `used + units` units."""
    units += used
    for plan in plans:
        planned = plan.after_undercounted(units) if units > 0 else plan
        units -= len(planned.units)
        yield planned


def _is_plain(settings: Settings) -> bool:
    return not settings.shuffle and settings.max_tokens is None and settings.pack is None


def _default_window(settings: Settings) -> int:
    if not _is_plain(settings):
        return WINDOW_ROWS
    return min(WINDOW_ROWS, _PLAIN_WINDOW_STEPS * (settings.batch_size or 1) * settings.world_size)


def _is_sharded(data: object, sharded: bool | None, world_size: int) -> bool:
    """Whether each rank has a separate shard of the stream.

    This raises rather than guess, since a wrong guess would silently lose most rows or repeat all.
    """
    sharded = None if sharded is None else flag("sharded", sharded)
    if world_size == 1:
        return False
    # What `split_dataset_by_node` leaves on a dataset.
    if getattr(data, "_distributed", None) is not None:
        if sharded is False:
            raise ValueError("sharded is False, but the data is split by node; leave sharded out")
    elif sharded is None:
        raise ValueError(
            f"there are {world_size} ranks; pass sharded=True if each has a stream of its own "
            "rows, or sharded=False if all read the same stream and the Loader is to shard it"
        )
    elif not sharded:
        return False
    distributed = distributed_if_initialized()
    if not (distributed and distributed.get_world_size() == world_size):
        raise ValueError(
            f"sharded streams need torch.distributed to stop all ranks together, but it has no "
            f"group of {world_size}; call init_process_group first, or give all ranks the whole "
            "stream and pass sharded=False"
        )
    return True
