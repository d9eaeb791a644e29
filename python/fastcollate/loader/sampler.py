"""One rank's batches as row numbers, and how far through them it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

from fastcollate.loader import state as stored
from fastcollate.loader.grouping import RowGroups
from fastcollate.loader.mixture import Mixture
from fastcollate.loader.planner import Planner
from fastcollate.loader.position import Position, Sampler, Step
from fastcollate.loader.settings import Stint, taken
from fastcollate.loader.widths import Sizer
from fastcollate.options import bounded
from fastcollate.protocols import CollateFn, Row
from fastcollate.sources.kinds import Data, source_of
from fastcollate.sources.source import Identity, Numbers


class BatchSampler(Sampler):
    """Gives lists of row numbers, as torch's `DataLoader` expects of its `batch_sampler`.

    Users hold it too, so the methods that only the loader calls have an underscore.
    """

    def __init__(self, data: Data, collator: CollateFn, sizer: Sizer, rank: int) -> None:
        super().__init__(collator)
        needs, self._settings, self._rank = sizer.needs, sizer.settings, rank
        self._mixture = data._named(needs.ids, needs.fields) if isinstance(data, Mixture) else None
        self._source = source_of(data if self._mixture is None else self._mixture, needs.fields)
        self._count, self._ids = len(self._source), needs.ids
        sizes = sizer.sizes(self._source)
        self._planner = Planner(self._count, sizes, self._settings, self._mixture)
        self._planned: tuple[Hashable, RowGroups] | None = None
        # Whether every whole epoch has as many steps.
        self._is_regular = self._mixture is None or (sizes is None and self._mixture._by == "rows")
        self._steps: dict[Hashable, int] = {}
        self._steps_of(Position(0))

    def __len__(self) -> int:
        position = self._position
        is_over = self._is_spent() and not position.is_open
        return self._steps_of(Position(position.epoch + 1) if is_over else position)

    def __iter__(self) -> Iterator[list[Any]]:
        with self._pass(uses_collator=True) as one:
            for step in self._remaining(one.position):
                self._advance(one.position, step)
                yield self._keys(step.rows)
                one.take_over()

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        epoch, position = bounded("epoch", epoch, 0, bits=62), self._position
        # A resumed loop announces the epoch that it is in the middle of.
        if epoch == position.epoch and position.start and not self._is_spent():
            self._reset(self._next_position())
            return
        self._announce(epoch)
        self._reset(Position(epoch))

    def state_dict(self) -> dict[str, Any]:
        """As `Loader.state_dict`."""
        position, collator = self._position_to_save(), self._saved_collator_state()
        order = self._plan(position).checksum
        return stored.write(position, self._described(), self._identity, order, collator)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `Loader.load_state_dict`."""
        # A plan that has changed may need `drop_last`, where the saved one did not.
        may_have_changed = self._planner.has_undercounted_plan
        position, last = stored.position(state, self._described(), may_have_changed)
        if not stored.has_data(state, self._identity):
            raise ValueError(
                "the state is for other data, or for the same rows in another order; if your rows "
                "are meant to vary, set state['data'] = None"
            )
        if self._planner.has_old_plan:
            position.is_on_old_plan = not stored.has_order(state, self._order(position, last))
        if may_have_changed and stored.has_order(state, self._undercounted_order(position, last)):
            last = self._leave_undercounted_plan(position, last)
        elif not stored.has_order(state, self._order(position, last)):
            raise ValueError(
                "the state does not match this Loader's batches: it is damaged, or the rows' "
                "lengths or the collator's padding differ; restore them, or start the epoch again "
                f"with set_epoch({position.epoch})"
            )
        # An epoch that has not begun needs no old plan.
        position.is_on_old_plan &= position.step > 0
        self._hand_over(position, last)
        is_overfull = position.is_on_old_plan and not position.earlier
        if is_overfull and position.step < self._steps_of(position):
            stored.warn_of_old_plan("epoch", self._settings.max_tokens)
        self._load_collator(state["collator"], position.epoch)
        self._reset(position)

    def _order(self, position: Position, ranks: Stint) -> int | None:
        """The checksum of the position's plan; `None` if the rows could not have made its steps."""
        try:
            return self._plan(position, ranks).checksum
        except (IndexError, ValueError):
            return None

    def _undercounted_order(self, position: Position, ranks: Stint) -> int | None:
        """The same, for the release that counted a collator's added tokens once in a row."""
        throughout = dataclasses.replace(position, undercounted_steps=position.step + 1)
        return self._order(throughout, ranks)

    def _leave_undercounted_plan(self, position: Position, last: Stint) -> Stint:
        """For a position from that release: plans the rest of the epoch afresh, if it must.

        Returns the stint that is left to hand over.
        """
        if self._undercounted_order(position, last) == self._order(position, last):
            return last
        position.undercounted_steps = position.step
        position.earlier += (last,) if last.steps else ()
        return last._replace(steps=0)

    def _hand_over(self, position: Position, last: Stint) -> None:
        """Deals the rest of the epoch to this loader's ranks, if others saved the position."""
        stored.hand_over(position, last, self._settings)
        try:
            self._steps_of(position)
        except ValueError as error:
            raise ValueError(f"in the rest of epoch {position.epoch}, {error}") from None

    def _plan(self, position: Position, ranks: Stint | None = None) -> RowGroups:
        """The batches after the position's earlier stints, for this loader's ranks or others."""
        settings = self._settings if ranks is None else ranks.of(self._settings)
        epoch = position.epoch if settings.shuffle or self._mixture is not None else 0
        key = (
            settings,
            epoch,
            position.earlier,
            position.is_on_old_plan,
            position.undercounted_steps,
        )
        if self._planned is None or self._planned[0] != key:
            self._planned = None  # Frees the last epoch's plan first.
            self._planned = key, self._planner.batches(*key)
        return self._planned[1]

    def _steps_of(self, position: Position) -> int:
        is_regular = self._is_regular and not position.earlier
        plan = position.earlier, position.is_on_old_plan, position.undercounted_steps
        key = 0 if is_regular else position.epoch, plan
        if key not in self._steps:
            rest = len(self._plan(position)) // self._settings.world_size
            self._steps[key] = taken(position.earlier)[0] + rest
        return self._steps[key]

    def _next_position(self) -> Position:
        if len(self._source) != self._count:
            raise ValueError(
                f"the data had {self._count} rows when the loader was made, and has "
                f"{len(self._source)} now; make a new Loader"
            )
        old = self._position
        return Position(old.epoch + 1) if self._is_spent() else old.resumed_at(old.start)

    def _is_spent(self) -> bool:
        """A loop that takes exactly `len()` batches never lets its pass end."""
        position = self._position
        return position.start < position.step == self._steps_of(position)

    def _remaining(self, position: Position) -> Iterator[Step]:
        batches, ranks = self._plan(position), self._settings.world_size
        steps_before, batches_before = taken(position.earlier)
        is_overfull = position.is_on_old_plan and not position.earlier
        for number in range(position.start, steps_before + len(batches) // ranks):
            at = (number - steps_before) * ranks + self._rank
            yield Step(position.epoch, number, batches_before + at, batches[at], is_overfull)

    def _keys(self, rows: Numbers) -> list[Any]:
        """What the data's `__getitem__` takes for these rows."""
        keys: list[Any] = rows.tolist() if self._mixture is None else self._mixture._keys(rows)
        return keys

    def _first(self) -> Step | None:
        return next(self._remaining(Position(self._position.epoch)), None)

    def _take(self, step: Step) -> list[Row]:
        return self._source.take(step.rows)

    def _described(self) -> dict[str, Any]:
        mixture = self._mixture
        shares = None if mixture is None else {mixture._by: list(mixture._quotas)}
        return {"rows": self._count, **dataclasses.asdict(self._settings), "mixture": shares}

    @cached_property
    def _identity(self) -> Identity:
        return self._source.identity(self._ids)
