"""What the samplers of datasets and of streams share: passes over an epoch, and their position."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastcollate.base.errors import warn
from fastcollate.base.protocols import CollateFn, Row
from fastcollate.data.loader.position import Position, Step
from fastcollate.data.loader.sizes import Sizer
from fastcollate.data.sources.kinds import Data


class Sampler:
    """Plans one rank's batches, and keeps the collator's epoch and state in step with them."""

    def __init__(self, data: Data, collator: CollateFn, sizer: Sizer, rank: int) -> None:
        self.data, self.rank, self.spec, self.settings = data, rank, sizer.spec, sizer.settings
        self.collator: Any = collator
        self.position = Position(0)
        # Counts `set_epoch` and `load_state_dict`. A pass from before either call no longer moves
        # the position.
        self._resets = 0
        # The last pass that was under way when another took over.
        self._interrupted: Position | None = None

    def _next_position(self) -> Position:
        """Where a pass would begin now."""
        raise NotImplementedError

    def remaining(self, position: Position) -> Iterator[Step]:
        """The steps of a pass that begins at `position`."""
        raise NotImplementedError

    def take(self, step: Step) -> list[Row]:
        raise NotImplementedError

    def advance(self, position: Position, step: Step) -> None:
        position.step = step.number + 1

    def _finish(self, position: Position) -> None:
        """Called when a pass has given its last batch."""

    def reset(self, position: Position) -> None:
        self.position, self._resets, self._interrupted = position, self._resets + 1, None

    def _position_to_save(self) -> Position:
        position, other = self.position, self._interrupted
        # Only warns, since a training loop paused for evaluation looks like a forgotten iterator.
        if other is not None and other is not position and other.is_open:
            warn(
                f"the state is for step {position.step} of epoch {position.epoch}, where the "
                f"latest pass is, but another is still open at step {other.step} of epoch "
                f"{other.epoch}; give each its own Loader, or delete an iterator that is done with"
            )
        return position

    @contextmanager
    def open_pass(self, *, uses_collator: bool) -> Iterator[Pass]:
        """Starts a pass, and moves on to the next epoch if the pass completes.

        `uses_collator` says whether the collator's epoch and state affect its batches.
        """
        interrupted, position = self.position, self._next_position()
        one = Pass(self, position, self._resets, uses_collator)
        one.take_over()
        if position.start == 0 and uses_collator:
            self._set_collator_epoch(position.epoch)
        position.is_open = True
        try:
            yield one
        except BaseException:
            position.is_open = False
            # After a peek such as `next(iter(loader))`, the interrupted pass is current again.
            was_behind = position.epoch == interrupted.epoch and position.step <= interrupted.step
            was_peek = was_behind or not position.is_past_first_batch
            if self.position is position and interrupted.is_open and was_peek:
                one._replace(position=interrupted).take_over()
            raise
        position.is_open = False
        if one.resets == self._resets:
            self.position = Position(position.epoch + 1)
        self._finish(position)

    def _set_collator_epoch(self, epoch: int) -> None:
        if hasattr(self.collator, "set_epoch"):
            self.collator.set_epoch(epoch)

    def collator_state(self) -> object:
        is_stateful = hasattr(self.collator, "load_state_dict")
        return copy.deepcopy(self.collator.state_dict()) if is_stateful else None

    def _saved_collator_state(self) -> object:
        ahead = self.position.collator
        return self.collator_state() if ahead is None else ahead

    def _load_collator(self, state: object, epoch: int) -> None:
        if (state is None) == hasattr(self.collator, "load_state_dict"):
            raise ValueError(
                f"the state is for another kind of collator than {type(self.collator).__name__}; "
                f"use the same, or start the epoch again with set_epoch({epoch})"
            )
        if state is not None:
            # Loaded once before `set_epoch` too, so that a rejected state leaves the epoch
            # unchanged.
            self.collator.load_state_dict(state)
        self._set_collator_epoch(epoch)
        if state is not None:
            self.collator.load_state_dict(state)


class Pass(NamedTuple):
    """One iteration over a loader. Several may be open at once."""

    sampler: Sampler
    position: Position
    resets: int
    uses_collator: bool

    def take_over(self) -> None:
        """Makes this pass's position the loader's, with the collator as this pass left it."""
        sampler, position, other = self.sampler, self.position, self.sampler.position
        if other is position or self.resets != sampler._resets:
            return
        if self.uses_collator and other.is_open:
            other.paused = sampler.collator_state()
        if self.uses_collator and position.is_open:
            is_stateful = hasattr(sampler.collator, "load_state_dict")
            if position.paused is not None or not is_stateful:
                sampler._load_collator(position.paused, position.epoch)
        if other.is_open and other.is_past_first_batch:
            sampler._interrupted = other
        sampler.position = position
