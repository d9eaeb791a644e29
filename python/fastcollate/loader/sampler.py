"""One rank's batches as row numbers, and how far through them it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from fastcollate.loader import state as stored
from fastcollate.loader.grouping import Groups, group
from fastcollate.loader.identity import identify
from fastcollate.loader.progress import Position, Progress, Step
from fastcollate.loader.settings import Settings
from fastcollate.loader.sharding import even_out
from fastcollate.loader.sources import Source
from fastcollate.loader.widths import main_column, sizes_of
from fastcollate.options import bounded


class BatchSampler(Progress):
    """Gives lists of row numbers, as torch's `DataLoader` expects of its `batch_sampler`.

    Users hold it too, so the methods that only the loader calls have an underscore.
    """

    def __init__(self, source: Source, collator: Any, settings: Settings, rank: int) -> None:
        super().__init__(collator)
        self._source = source
        self._settings, self._rank = settings, rank
        self._sizes = sizes_of(source, collator, settings)
        self._planned: tuple[int, Groups] | None = None
        self._steps = len(self._plan(0)) // settings.world_size

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        position = self._begin()
        if position.start == 0:
            self._announce(position.epoch)
        for step in self._remaining(position):
            self._advance(position, step)
            yield step.rows.tolist()
        self._finish(position)

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        epoch, position = bounded("epoch", epoch, 0, bits=62), self._position
        # A resumed loop announces the epoch that it is in the middle of.
        if epoch == position.epoch and position.start and not self._is_spent(position):
            position.step = position.start
            return
        self._announce(epoch)
        self._position = Position(epoch)

    def state_dict(self) -> dict[str, Any]:
        """As `Loader.state_dict`."""
        position = self._position
        collator = self._collator_state() if position.collator is None else position.collator
        order = self._plan(position.epoch).checksum
        return stored.write(
            position.epoch, position.step, self._described(), self._identity, order, collator
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `Loader.load_state_dict`."""
        epoch, step = stored.position(state, self._described())
        stored.check_data(state, self._identity)
        stored.check_order(state, self._plan(epoch).checksum)
        self._load_collator(state, epoch)
        self._position = Position(epoch, start=step, step=step)

    def _plan(self, epoch: int) -> Groups:
        planned, settings = self._planned, self._settings
        if planned is None or (settings.shuffle and planned[0] != epoch):
            planned = self._planned = None  # Frees the last epoch's plan first.
            batches = group(self._source.count, self._sizes, settings, epoch)
            planned = epoch, even_out(batches, settings.world_size, settings.drop_last)
            self._planned = planned
        return planned[1]

    def _begin(self) -> Position:
        self._source.check_unchanged()
        if self._is_spent(self._position):
            self._finish(self._position)
        position = self._position
        position.step, position.collator = position.start, None
        return position

    def _is_spent(self, position: Position) -> bool:
        """A loop that takes exactly `len()` batches never lets its pass end."""
        return position.start < position.step == self._steps

    def _remaining(self, position: Position) -> Iterator[Step]:
        batches = self._plan(position.epoch)
        for number in range(position.start, self._steps):
            batch = number * self._settings.world_size + self._rank
            yield Step(position.epoch, number, batch, batches[batch])

    def _first(self) -> Step | None:
        return next(self._remaining(Position(self._position.epoch)), None)

    def _take(self, step: Step) -> Any:
        return self._source.take(step.rows)

    def _advance(self, position: Position, step: Step) -> None:
        position.step = step.number + 1

    def _described(self) -> dict[str, Any]:
        return {"rows": self._source.count, **dataclasses.asdict(self._settings)}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return identify(self._source, main_column(self._collator))
