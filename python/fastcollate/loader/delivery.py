"""Fetches, collates and hands over the batches that a sampler plans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastcollate.collation.draws import BatchSeed
from fastcollate.collation.needs import Needs
from fastcollate.collation.objective import RandomCollator
from fastcollate.errors import RowError, name_dataset_row
from fastcollate.loader.bounds import check_budget
from fastcollate.loader.position import Position, Step
from fastcollate.loader.sampler import BatchSampler
from fastcollate.loader.settings import Settings
from fastcollate.loader.stream_sampler import StreamSampler
from fastcollate.protocols import CollateFn

if TYPE_CHECKING:
    from fastcollate.loader.device import Mover


@dataclass(eq=False)
class Delivery:
    sampler: BatchSampler | StreamSampler
    collator: CollateFn
    needs: Needs
    settings: Settings

    def batches(self, collate: CollateFn, mover: Mover | None) -> Iterator[Any]:
        """One pass. `collate` is the collator, or a call of it for another framework."""
        sampler, kind = self.sampler, type(self.collator)
        # Our collators take the epoch from the `BatchSeed`, and may be in use elsewhere too.
        has_own_hooks = any(
            getattr(kind, hook, None) is not getattr(RandomCollator, hook)
            for hook in ("set_epoch", "state_dict")
        )
        with sampler._pass(uses_collator=has_own_hooks) as one:
            steps = sampler._remaining(one.position)
            made: Iterator[tuple[Step, Any]] = ((at, self._batch(collate, at)) for at in steps)
            if mover is not None:
                made = self._moved(made, mover, one.position)
            for step, batch in made:
                sampler._advance(one.position, step)
                yield batch
                one.take_over()

    def preview(self, collate: CollateFn) -> Any:
        """The first batch, or `None`. Neither the position nor the collator's state moves."""
        if (first := self.sampler._first()) is None:
            return None
        before = self.sampler._collator_state()
        batch = self._batch(collate, first)
        if before is not None:
            self.sampler._collator.load_state_dict(before)
        return batch

    def steps(self) -> int | None:
        """Those of every pass, or `None` if the next or a later one may have another number."""
        if self.sampler._position.start or isinstance(self.sampler, StreamSampler):
            return None
        return len(self.sampler) if self.sampler._is_regular else None

    def _batch(self, collate: CollateFn, step: Step) -> Any:
        rows, settings = self.sampler._take(step), self.settings
        try:
            batch = BatchSeed(settings.seed, step.epoch, step.batch).collate(collate, rows)
        except RowError as error:
            name_dataset_row(error, step.rows)
            raise
        if settings.max_tokens is not None or settings.pack is not None:
            max_tokens = None if step.is_on_old_plan else settings.max_tokens
            check_budget(batch, self.needs, max_tokens, settings.pack, settings.batch_size)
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
