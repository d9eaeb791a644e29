"""A budget's batch sampler and stream, which resume from a checkpoint of any world size.

A trainer finds its place by dividing `global_step` by the steps of an epoch. That is wrong once the
world size has changed within a run, and for a mixture, whose epochs differ in length. So the
sampler also computes the run's length in epochs and steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, pairwise, repeat
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from fastcollate.base.protocols import Row
from fastcollate.data.loader.old_plans import NO_OLD_PLAN, OldPlan, undercounted_through
from fastcollate.data.loader.position import Position
from fastcollate.data.loader.row_sampler import RowSampler
from fastcollate.data.loader.saved_state import seal
from fastcollate.data.loader.settings import StepsAtWorldSize, count_steps
from fastcollate.data.loader.stream_sampler import StreamSampler
from fastcollate.trainer.checkpoint_entry import Entry, Place

_RANK_SETTINGS = ("world_size", "drop_last")


class Schedule(NamedTuple):
    """The length of a run. Its steps are the optimizer's."""

    epochs: int
    steps_per_epoch: int
    steps: int


class PlannedBatches:
    """The `batch_sampler` of a trainer with a budget."""

    def __init__(self, sampler: RowSampler) -> None:
        self.sampler = sampler
        # The batches that the trainer will skip in the resumed epoch. They come as empty lists.
        self._skipped = 0

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        start = self.sampler.position.start
        return len(self.sampler) + (self._skipped - start if start else 0)

    def __iter__(self) -> Iterator[list[Any]]:
        yield from repeat([], self._skipped if self.sampler.position.start else 0)
        yield from self.sampler

    def resume(self, entry: Entry, now: Mapping[str, Any], global_step: int) -> Place:
        """Goes to the checkpoint's place. `now` is this run's counterpart of `entry.batching`."""
        sampler, saved = self.sampler, entry.batching
        if saved is None:
            entry.check_same(now)
        assert saved is not None
        may_differ = ["gradient_accumulation_steps"]
        # The current plan may need `drop_last` where an undercounted one did not.
        is_undercounted = entry.is_undercounted and sampler.sizes.has_undercounted_plan
        if saved["world_size"] != now["world_size"] or is_undercounted:
            may_differ += _RANK_SETTINGS
        expected = {**now, **{name: saved[name] for name in may_differ}}
        entry.check_same(expected | {"order": saved.get("order")})
        old = undercounted_through(0) if is_undercounted else NO_OLD_PLAN
        first_epoch = sampler.plan(Position(0, old_plan=old), entry.ranks())
        entry.check_same(expected | {"order": seal(first_epoch.checksum, 0)})
        if (place := entry.place) is None:
            accumulated = saved["gradient_accumulation_steps"]
            steps = len(first_epoch) // saved["world_size"]
            epoch, updates = divmod(global_step, -(-steps // accumulated))
            place = Place(Position(epoch).resumed_at(updates * accumulated), updates)
        position, updates = place
        last = entry.ranks(position.step - count_steps(position.earlier))
        sampler.resume(position, last, is_undercounted)
        if position.step >= len(sampler):
            sampler.set_epoch(position.epoch + 1)
            updates = 0
        self._skipped = updates * now["gradient_accumulation_steps"]
        return Place(sampler.position.resumed_at(sampler.position.step), updates)

    def schedule(
        self, args: TrainingArguments, place: Place, global_step: int, per_epoch: int
    ) -> Schedule | None:
        """The length of the whole run; `None` if the trainer's own estimate is right."""
        sampler, (position, updates) = self.sampler, place

        def updates_in(batches: int) -> int:
            return max(-(-batches // args.gradient_accumulation_steps), 1)

        current = updates_in(len(self))
        is_at_place = (position.epoch, updates) == divmod(global_step, per_epoch)
        if is_at_place and current == per_epoch and sampler.is_regular:
            return None
        before, epochs_left = global_step - updates, args.num_train_epochs - position.epoch
        if args.max_steps > 0:
            # A mixture's later epochs may be shorter. The trainer stops at `max_steps` anyway.
            later = max(-(-(args.max_steps - before - current) // per_epoch), 0)
            epochs = position.epoch + 1 + later * (1 if sampler.is_regular else 2)
            steps = args.max_steps
        else:
            left = current * min(epochs_left, 1)
            for nth in range(1, math.ceil(epochs_left)):
                batches = sampler.steps_of(Position(position.epoch + nth))
                left += updates_in(batches) * min(epochs_left - nth, 1)
            epochs, steps = math.ceil(args.num_train_epochs), max(before + math.ceil(left), 1)
        # The trainer finds the steps done in this epoch as a remainder, so `steps_per_epoch` must
        # be larger than they are.
        return Schedule(epochs, max(per_epoch, updates + 1), steps)


class PlannedStream(IterableDataset):  # type: ignore[misc]
    """The dataset of a trainer with a budget and a stream. Each item is the rows of one batch."""

    def __init__(self, plan: Callable[[StepsAtWorldSize | None, OldPlan], StreamSampler]) -> None:
        """`plan` is `Budget.plan_stream`, with its first arguments given."""
        self._plan, self.sampler = plan, plan(None, NO_OLD_PLAN)
        self._replayed = Position(0)

    def resume(self, entry: Entry, now: Mapping[str, Any], batches: int) -> Position:
        """Prepares to replay the `batches` that the trainer will skip, as first planned."""
        saved = entry.batching or now
        has_other_ranks = saved["world_size"] != now["world_size"] and not now["sharded"]
        may_differ = _RANK_SETTINGS if has_other_ranks else ()
        entry.check_same({**now, **{name: saved[name] for name in may_differ}})
        earlier = entry.place.position.earlier if entry.place else ()
        if has_other_ranks:
            earlier += (entry.ranks(batches - count_steps(earlier)),)
        self._replayed = Position(0, earlier=earlier, old_plan=entry.old_plan(batches))
        self.sampler = self._plan(None, self._replayed.old_plan)
        return self._replayed

    def set_epoch(self, epoch: int) -> None:
        self._replayed = Position(epoch) if epoch else self._replayed
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Row]]:
        earlier, old = self._replayed.earlier, self._replayed.old_plan
        samplers = [*(self._plan(ranks, old) for ranks in earlier), self.sampler]
        for ranks, (sampler, following) in zip(earlier, pairwise(samplers), strict=True):
            yield from islice(sampler, ranks.steps)
            following.load_state_dict(sampler.state_dict())
        yield from self.sampler
