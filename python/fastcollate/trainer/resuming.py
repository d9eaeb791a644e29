"""Resumes a budget's batches at their place, whatever ranks saved the checkpoint.

A trainer finds its place by dividing `global_step` by the steps of an epoch. That is wrong once an
epoch has had other ranks, and for a mixture, whose epochs differ in length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

from transformers import TrainingArguments

from fastcollate.loader.position import Position
from fastcollate.loader.sampler import BatchSampler
from fastcollate.loader.settings import taken
from fastcollate.loader.state import seal
from fastcollate.trainer.entry import Entry, Place


class PlannedBatches:
    """The `batch_sampler` of a trainer with a budget."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler
        # The batches that the trainer will skip in the resumed epoch. They come as empty lists.
        self._skipped = 0

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        start = self._sampler._position.start
        return len(self._sampler) + (self._skipped - start if start else 0)

    def __iter__(self) -> Iterator[list[Any]]:
        yield from repeat([], self._skipped if self._sampler._position.start else 0)
        yield from self._sampler

    def resume(self, entry: Entry, now: Mapping[str, Any], global_step: int) -> Place:
        """`now` describes these batches, as `entry.batching` does those of the checkpoint."""
        sampler, saved = self._sampler, entry.batching
        if saved is None:
            entry.check_same(now)
        assert saved is not None
        free = ["gradient_accumulation_steps"]
        # A plan that has changed may need `drop_last`, where the saved one did not.
        may_have_changed = entry.is_undercounted and sampler._planner.has_undercounted_plan
        if saved["world_size"] != now["world_size"] or may_have_changed:
            free += ["world_size", "drop_last"]
        expected = {**now, **{name: saved[name] for name in free}}
        entry.check_same(expected | {"order": saved.get("order")})
        first = sampler._plan(Position(0, undercounted_steps=int(may_have_changed)), entry.ranks())
        entry.check_same(expected | {"order": seal(first.checksum, 0)})
        if (place := entry.place) is None:
            accumulated, steps = saved[free[0]], len(first) // saved["world_size"]
            epoch, updates = divmod(global_step, -(-steps // accumulated))
            place = Place(Position(epoch).resumed_at(updates * accumulated), updates)
        position = place.position
        last = entry.ranks(position.step - taken(position.earlier)[0])
        if may_have_changed:
            last = sampler._leave_undercounted_plan(position, last)
        sampler._hand_over(position, last)
        if position.step >= sampler._steps_of(position):
            place = Place(Position(position.epoch + 1), 0)
        sampler._reset(place.position.resumed_at(place.position.step))
        self._skipped = place.updates * now["gradient_accumulation_steps"]
        return place

    def schedule(
        self, args: TrainingArguments, place: Place, global_step: int, per_epoch: int
    ) -> tuple[int, int, int] | None:
        """The epochs, the steps of one and the steps in all, unless the trainer's own are right."""
        sampler, (position, updates) = self._sampler, place

        def updates_in(batches: int) -> int:
            return max(-(-batches // args.gradient_accumulation_steps), 1)

        own = updates_in(len(self))
        is_plain = (position.epoch, updates, own) == (*divmod(global_step, per_epoch), per_epoch)
        if is_plain and sampler._is_regular:
            return None
        begun, epochs = global_step - updates, args.num_train_epochs - position.epoch
        if args.max_steps > 0:
            # A mixture's later epochs may be shorter. The trainer stops at `max_steps` anyway.
            later = max(-(-(args.max_steps - begun - own) // per_epoch), 0)
            count = position.epoch + 1 + later * (1 if sampler._is_regular else 2)
            return count, _Dividing(per_epoch, place), args.max_steps
        steps = own * min(epochs, 1)
        for nth in range(1, math.ceil(epochs)):
            batches = sampler._steps_of(Position(position.epoch + nth))
            steps += updates_in(batches) * min(epochs - nth, 1)
        count = math.ceil(args.num_train_epochs)
        return count, _Dividing(per_epoch, place), max(begun + math.ceil(steps), 1)


class _Dividing(int):
    """An epoch's steps. Dividing by it gives the place, for which transformers 4 has no hook."""

    _place: Place

    def __new__(cls, steps: int, place: Place) -> _Dividing:
        made = super().__new__(cls, steps)
        made._place = place
        return made

    def __rfloordiv__(self, _global_step: int) -> int:
        return self._place.position.epoch

    def __rmod__(self, _global_step: int) -> int:
        return self._place.updates
