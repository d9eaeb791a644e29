"""Fetches, collates and hands over the batches that a sampler plans."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from fastcollate.base.errors import RowError, name_dataset_row
from fastcollate.base.protocols import CollateFn
from fastcollate.collators.shared.draws import BatchSeed
from fastcollate.collators.shared.objective import RandomCollator
from fastcollate.data.loader.budget_check import check_budget
from fastcollate.data.loader.position import Position, Step
from fastcollate.data.loader.row_sampler import RowSampler
from fastcollate.data.loader.stream_sampler import StreamSampler

if TYPE_CHECKING:
    from fastcollate.data.loader.device import Mover


class Delivery:
    def __init__(self, sampler: RowSampler | StreamSampler) -> None:
        self.sampler, self.collator = sampler, sampler.collator
        self.spec, self.settings = sampler.spec, sampler.settings

    def batches(self, collate: CollateFn, mover: Mover | None) -> Iterator[Any]:
        """Yields one pass's batches. `collate` is the collator, perhaps bound to a framework."""
        sampler, kind = self.sampler, type(self.collator)
        # Our collators take the epoch from the `BatchSeed` and may be in use elsewhere, so their
        # state is left alone unless they override these methods.
        has_own_hooks = any(
            getattr(kind, hook, None) is not getattr(RandomCollator, hook)
            for hook in ("set_epoch", "state_dict")
        )
        with sampler.open_pass(uses_collator=has_own_hooks) as one:
            position = one.position
            made = self._made(collate, sampler.remaining(position))
            for step, batch in made if mover is None else self._moved(made, mover, position):
                sampler.advance(position, step)
                yield batch
                del batch
                if sampler.position is not position:
                    one.take_over()

    def preview(self, collate: CollateFn) -> Any:
        """The first batch, or `None`. Neither the position nor the collator's state moves."""
        if (first := self.sampler.first_step()) is None:
            return None
        before = self.sampler.collator_state()
        _, batch = next(self._made(collate, [first]))
        if before is not None:
            self.sampler.collator.load_state_dict(before)
        return batch

    def steps(self) -> int | None:
        """The number of steps in a pass, or `None` if it may differ from one pass to the next."""
        if self.sampler.position.start or isinstance(self.sampler, StreamSampler):
            return None
        return len(self.sampler) if self.sampler.is_regular else None

    def _made(self, collate: CollateFn, steps: Iterable[Step]) -> Iterator[tuple[Step, Any]]:
        take, settings = self.sampler.take, self.settings
        has_budget = settings.max_tokens is not None or settings.pack is not None
        for step in steps:
            rows = take(step)
            try:
                batch = BatchSeed(settings.seed, step.epoch, step.batch).collate(collate, rows)
            except RowError as error:
                name_dataset_row(error, step.rows)
                raise
            if has_budget:
                max_tokens = None if step.may_exceed_budget else settings.max_tokens
                check_budget(batch, self.spec, max_tokens, settings.pack, settings.batch_size)
            yield step, batch
            del rows, batch  # The next batch can then reuse their memory.

    def _moved(
        self, made: Iterator[tuple[Step, Any]], mover: Mover, position: Position
    ) -> Iterator[tuple[Step, Any]]:
        """Yields the batches on the device. On CUDA, it first starts copying the next batch."""
        started = ((step, mover.start(batch)) for step, batch in made)
        current = next(started, None)
        while current is not None:
            following, failure = None, None
            if mover.overlaps:
                position.collator = self.sampler.collator_state()
                try:
                    following = next(started, None)
                except Exception as error:  # Raised at the next step, where it belongs.
                    failure = error
            yield current[0], mover.finish(*current[1])
            if failure is not None:
                raise failure
            current = following if mover.overlaps else next(started, None)
