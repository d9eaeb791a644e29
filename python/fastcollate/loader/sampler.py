"""One rank's batches as row numbers, and how far through them it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from fastcollate.loader import state as stored
from fastcollate.loader.grouping import RowGroups, group, is_always_within_budget
from fastcollate.loader.position import Position, Sampler, Step
from fastcollate.loader.sharding import even_out
from fastcollate.loader.widths import Sizer
from fastcollate.options import bounded
from fastcollate.protocols import CollateFn, Row
from fastcollate.sources.source import Identity, Source


class BatchSampler(Sampler):
    """Gives lists of row numbers, as torch's `DataLoader` expects of its `batch_sampler`.

    Users hold it too, so the methods that only the loader calls have an underscore.
    """

    def __init__(self, source: Source, collator: CollateFn, sizer: Sizer, rank: int) -> None:
        super().__init__(collator)
        self._source, self._count, self._ids = source, len(source), sizer.needs.ids
        self._settings, self._rank = sizer.settings, rank
        sizes = sizer.sizes(source)
        self._sizes = None if sizes is None else sizes.of_ids
        # The sizes that the first release planned by, if its batches would exceed the budget.
        self._old_sizes = None
        has_more = sizes is not None and sizes.widest is not sizes.of_ids
        if sizes and has_more and not is_always_within_budget(*sizes, self._settings):
            self._old_sizes, self._sizes = sizes
        self._planned: tuple[tuple[int, bool], RowGroups] | None = None
        self._steps = self._steps_of(Position(0))

    def __len__(self) -> int:
        position = self._position
        return self._steps_of(position) if position.is_on_old_plan else self._steps

    def __iter__(self) -> Iterator[list[int]]:
        with self._pass(uses_collator=True) as one:
            for step in self._remaining(one.position):
                self._advance(one.position, step)
                yield step.rows.tolist()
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
        return stored.write(
            position.epoch, position.step, self._described(), self._identity, order, collator
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `Loader.load_state_dict`."""
        epoch, step = stored.position(state, self._described())
        if not stored.has_data(state, self._identity):
            raise ValueError(
                "the state is for other data, or for the same rows in another order; if your rows "
                "are meant to vary, set state['data'] = None"
            )
        position = Position(epoch, step, step)
        if self._old_sizes is not None:
            position.is_on_old_plan = not stored.has_order(state, self._plan(position).checksum)
        if not stored.has_order(state, self._plan(position).checksum):
            raise ValueError(
                "the state does not match this Loader's batches: it is damaged, or the rows' "
                "lengths or the collator's padding differ; restore them, or start the epoch again "
                f"with set_epoch({epoch})"
            )
        # An epoch that has not begun needs no old plan.
        position.is_on_old_plan &= step > 0
        if position.is_on_old_plan and step < self._steps_of(position):
            stored.warn_of_old_plan("epoch", self._settings.max_tokens)
        self._load_collator(state["collator"], epoch)
        self._reset(position)

    def _plan(self, position: Position) -> RowGroups:
        settings = self._settings
        key = position.epoch if settings.shuffle else 0, position.is_on_old_plan
        if self._planned is None or self._planned[0] != key:
            self._planned = None  # Frees the last epoch's plan first.
            sizes = self._old_sizes if position.is_on_old_plan else self._sizes
            batches = group(self._count, sizes, settings, position.epoch)
            self._planned = key, even_out(batches, settings.world_size, settings.drop_last)
        return self._planned[1]

    def _steps_of(self, position: Position) -> int:
        return len(self._plan(position)) // self._settings.world_size

    def _next_position(self) -> Position:
        if len(self._source) != self._count:
            raise ValueError(
                f"the data had {self._count} rows when the loader was made, and has "
                f"{len(self._source)} now; make a new Loader"
            )
        old = self._position
        if self._is_spent():
            return Position(old.epoch + 1)
        return Position(old.epoch, old.start, old.start, is_on_old_plan=old.is_on_old_plan)

    def _is_spent(self) -> bool:
        """A loop that takes exactly `len()` batches never lets its pass end."""
        return self._position.start < self._position.step == len(self)

    def _remaining(self, position: Position) -> Iterator[Step]:
        batches, ranks = self._plan(position), self._settings.world_size
        for number in range(position.start, len(batches) // ranks):
            batch = number * ranks + self._rank
            yield Step(position.epoch, number, batch, batches[batch], position.is_on_old_plan)

    def _first(self) -> Step | None:
        return next(self._remaining(Position(self._position.epoch)), None)

    def _take(self, step: Step) -> list[Row]:
        return self._source.take(step.rows)

    def _described(self) -> dict[str, Any]:
        return {"rows": self._count, **dataclasses.asdict(self._settings)}

    @cached_property
    def _identity(self) -> Identity:
        return self._source.identity(self._ids)
