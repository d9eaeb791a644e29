"""One rank's batches as lists of indices, and its position among them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

from fastcollate.base.arguments import bounded
from fastcollate.base.protocols import CollateFn, Row
from fastcollate.data.loader import saved_state as stored
from fastcollate.data.loader.grouping import RowGroups
from fastcollate.data.loader.old_plans import (
    EpochSizes,
    OldPlan,
    undercounted_through,
    warn_of_plan_by_ids,
)
from fastcollate.data.loader.planner import Planner
from fastcollate.data.loader.position import Position, Step
from fastcollate.data.loader.sampler import Sampler
from fastcollate.data.loader.settings import StepsAtWorldSize, count_batches, count_steps
from fastcollate.data.loader.sizes import Sizer
from fastcollate.data.mixture import Mixture
from fastcollate.data.sources.kinds import Data, source_of
from fastcollate.data.sources.source import Identity, Numbers


class RowSampler(Sampler):
    """The sampler for a map-style dataset. Iterating over it gives lists of indices."""

    def __init__(self, data: Data, collator: CollateFn, sizer: Sizer, rank: int) -> None:
        super().__init__(data, collator, sizer, rank)
        spec = sizer.spec
        self._mixture = data._named(spec.ids, spec.fields) if isinstance(data, Mixture) else None
        self._source = source_of(data if self._mixture is None else self._mixture, spec.fields)
        self._count, self._ids = len(self._source), spec.ids
        sizes = sizer.sizes(self._source)
        self.sizes = EpochSizes(sizes, self.settings, is_mixture=self._mixture is not None)
        self._planner = Planner(self._count, self.sizes, self._mixture)
        self._planned: tuple[Hashable, RowGroups] | None = None
        # Whether every whole epoch has the same number of steps.
        self.is_regular = self._mixture is None or (sizes is None and self._mixture._by == "rows")
        self._steps: dict[Hashable, int] = {}
        self.steps_of(Position(0))

    def __len__(self) -> int:
        position = self.position
        is_over = self._is_spent() and not position.is_open
        return self.steps_of(Position(position.epoch + 1) if is_over else position)

    def __iter__(self) -> Iterator[list[Any]]:
        with self.open_pass(uses_collator=True) as one:
            for step in self.remaining(one.position):
                self.advance(one.position, step)
                yield self.keys_of(step.rows)
                one.take_over()

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        epoch, position = bounded("epoch", epoch, 0, bits=62), self.position
        # A resumed loop calls `set_epoch` with the loaded epoch, which must keep the position.
        if epoch == position.epoch and position.start and not self._is_spent():
            self.reset(self._next_position())
            return
        self._set_collator_epoch(epoch)
        self.reset(Position(epoch))

    def state_dict(self) -> dict[str, Any]:
        """As `Loader.state_dict`."""
        position, collator = self._position_to_save(), self._saved_collator_state()
        order = self.plan(position).checksum
        return stored.write(position, self._described(), self._identity, order, collator)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `Loader.load_state_dict`."""
        # The current plan may need `drop_last` where an undercounted one did not.
        position, last = stored.read(state, self._described(), self.sizes.has_undercounted_plan)
        if not stored.has_data(state, self._identity):
            raise ValueError(
                "the state is for other data, or for the same rows in another order; if your rows "
                "are meant to vary, set state['data'] = None"
            )
        found = self.sizes.find_plan(
            position.old_plan,
            position.step,
            lambda old: stored.has_order(state, self._checksum(position, last, old)),
        )
        if found is None:
            raise ValueError(
                "the state does not match this Loader's batches: it is damaged, or the rows' "
                "lengths or the collator's padding differ; restore them, or start the epoch again "
                f"with set_epoch({position.epoch})"
            )
        position.old_plan, is_undercounted = found
        self._take_over_epoch(position, last, is_undercounted)
        if self._may_exceed_budget(position) and position.step < self.steps_of(position):
            warn_of_plan_by_ids("epoch", self.settings.max_tokens)
        self._load_collator(state["collator"], position.epoch)
        self.reset(position)

    def resume(self, position: Position, last: StepsAtWorldSize, is_undercounted: bool) -> None:
        """Makes the next pass begin at `position.step`, for a caller that has checked the data.

        `last` has the world size that the position was saved with. `is_undercounted` says whether
        that run followed the undercounted plan of `old_plans`.
        """
        position = position.resumed_at(position.step)
        self._take_over_epoch(position, last, is_undercounted)
        self.reset(position)

    def _take_over_epoch(
        self, position: Position, last: StepsAtWorldSize, is_undercounted: bool
    ) -> None:
        """Replans the epoch's rest if it began with another world size or an undercounted plan."""
        if is_undercounted and self.sizes.has_undercounted_plan:
            plans = undercounted_through(position.step), position.old_plan
            if len({self._checksum(position, last, old) for old in plans}) > 1:
                position.old_plan = OldPlan(undercounted_steps=position.step)
                position.earlier += (last,) if last.steps else ()
                last = last._replace(steps=0)
        stored.hand_over(position, last, self.settings)
        try:
            self.steps_of(position)
        except ValueError as error:
            raise ValueError(f"in the rest of epoch {position.epoch}, {error}") from None

    def _checksum(self, position: Position, ranks: StepsAtWorldSize, old: OldPlan) -> int | None:
        """A plan's checksum; `None` if the data can't give the steps that `position` records."""
        try:
            return self.plan(dataclasses.replace(position, old_plan=old), ranks).checksum
        except (IndexError, ValueError):
            return None

    def plan(self, position: Position, ranks: StepsAtWorldSize | None = None) -> RowGroups:
        """The batches of all ranks after `position.earlier`, for this world size or another."""
        settings = self.settings if ranks is None else ranks.apply_to(self.settings)
        epoch = position.epoch if settings.shuffle or self._mixture is not None else 0
        key = settings, epoch, position.earlier, position.old_plan
        if self._planned is None or self._planned[0] != key:
            self._planned = None  # Frees the last epoch's plan first.
            self._planned = key, self._planner.batches(*key)
        return self._planned[1]

    def steps_of(self, position: Position) -> int:
        """The number of steps in the position's whole epoch."""
        is_regular = self.is_regular and not position.earlier
        key = 0 if is_regular else position.epoch, position.earlier, position.old_plan
        if key not in self._steps:
            rest = len(self.plan(position)) // self.settings.world_size
            self._steps[key] = count_steps(position.earlier) + rest
        return self._steps[key]

    def _next_position(self) -> Position:
        if len(self._source) != self._count:
            raise ValueError(
                f"the data had {self._count} rows when the loader was made, and has "
                f"{len(self._source)} now; make a new Loader"
            )
        old = self.position
        return Position(old.epoch + 1) if self._is_spent() else old.resumed_at(old.start)

    def _is_spent(self) -> bool:
        """Whether the current pass has yielded its last batch.

        A loop that takes exactly `len()` batches never exhausts its iterator, so its pass never
        ends by itself.
        """
        position = self.position
        return position.start < position.step == self.steps_of(position)

    def _may_exceed_budget(self, position: Position) -> bool:
        return position.old_plan.is_by_ids and not position.earlier

    def remaining(self, position: Position) -> Iterator[Step]:
        batches, ranks = self.plan(position), self.settings.world_size
        steps_before, batches_before = (
            count_steps(position.earlier),
            count_batches(position.earlier),
        )
        is_overfull = self._may_exceed_budget(position)
        for number in range(position.start, steps_before + len(batches) // ranks):
            at = (number - steps_before) * ranks + self.rank
            yield Step(position.epoch, number, batches_before + at, batches[at], is_overfull)

    def keys_of(self, rows: Numbers) -> list[Any]:
        """What the data's `__getitem__` takes for these rows."""
        keys: list[Any] = rows.tolist() if self._mixture is None else self._mixture._keys(rows)
        return keys

    def first_step(self) -> Step | None:
        return next(self.remaining(Position(self.position.epoch)), None)

    def take(self, step: Step) -> list[Row]:
        return self._source.take(step.rows)

    def _described(self) -> dict[str, Any]:
        mixture = self._mixture
        shares = None if mixture is None else {mixture._by: list(mixture._quotas)}
        return {"rows": self._count, **dataclasses.asdict(self.settings), "mixture": shares}

    @cached_property
    def _identity(self) -> Identity:
        return self._source.identity(self._ids)
