"""Fetches, collates and hands over the batches that a sampler plans."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastcollate.collation.draws import BatchSeed
from fastcollate.collation.objective import RandomCollator
from fastcollate.errors import RowError, name_dataset_row
from fastcollate.loader.progress import Position, Step
from fastcollate.loader.sampler import BatchSampler
from fastcollate.loader.settings import Settings
from fastcollate.loader.stream_sampler import StreamSampler
from fastcollate.loader.widths import check_batch

if TYPE_CHECKING:
    from fastcollate.loader.device import Mover

Collate = Callable[..., Any]
Sampler = BatchSampler | StreamSampler


@dataclass(eq=False)
class Delivery:
    sampler: Sampler
    collator: Collate
    settings: Settings

    def batches(self, collate: Collate, mover: Mover | None) -> Iterator[Any]:
        """One pass. `collate` is the collator, or a call of it for another framework."""
        sampler = self.sampler
        position = sampler._begin()
        # Our collators take the epoch from the `BatchSeed`, and may be in use elsewhere too.
        own_hook = getattr(type(self.collator), "set_epoch", None) is not RandomCollator.set_epoch
        if position.start == 0 and own_hook:
            sampler._announce(position.epoch)
        steps = sampler._remaining(position)
        made: Iterator[tuple[Step, Any]] = ((step, self._batch(collate, step)) for step in steps)
        if mover is not None:
            made = self._moved(made, mover, position)
        for step, batch in made:
            sampler._advance(position, step)
            yield batch
        sampler._finish(position)

    def preview(self, collate: Collate) -> Any:
        """The first batch, or `None`. Neither the position nor the collator's state moves."""
        if (first := self.sampler._first()) is None:
            return None
        before = self.sampler._collator_state()
        batch = self._batch(collate, first)
        if before is not None:
            self.sampler._collator.load_state_dict(before)
        return batch

    def steps(self) -> int | None:
        """Those of every pass, unless the data is a stream or the next pass is a resumed one."""
        if self.sampler._position.start or isinstance(self.sampler, StreamSampler):
            return None
        return len(self.sampler)

    def _batch(self, collate: Collate, step: Step) -> Any:
        rows, settings = self.sampler._take(step), self.settings
        try:
            batch = BatchSeed(settings.seed, step.epoch, step.batch).collate(collate, rows)
        except RowError as error:
            name_dataset_row(error, step.rows)
            raise
        if settings.max_tokens is not None or settings.pack is not None:
            check_batch(batch, self.collator, settings)
        return batch

    def _moved(
        self, made: Iterator[tuple[Step, Any]], mover: Mover, position: Position
    ) -> Iterator[tuple[Step, Any]]:
        """Where copies overlap, starts the next batch's before it hands one over."""
        started = ((step, mover.start(batch)) for step, batch in made)
        current = next(started, None)
        while current is not None:
            following, failure = None, None
            if mover.overlaps:
                position.collator = self.sampler._collator_state()
                try:
                    following = next(started, None)
                except Exception as error:  # It belongs to the next step.
                    failure = error
            yield current[0], mover.finish(*current[1])
            if failure is not None:
                raise failure
            current = following if mover.overlaps else next(started, None)
