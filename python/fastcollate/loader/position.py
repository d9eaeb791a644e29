"""How far a rank is through an epoch, for datasets and streams alike."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastcollate.errors import warn
from fastcollate.loader.settings import Stint
from fastcollate.protocols import CollateFn, Row
from fastcollate.sources.source import Numbers


class Step(NamedTuple):
    epoch: int
    # Its place in this rank's epoch, and among the batches of all ranks.
    number: int
    batch: int
    rows: Numbers
    # Whether a resumed state's plan made it, by the ids alone, so that it may exceed `max_tokens`.
    is_on_old_plan: bool
    # A stream's `RankBatch`, which holds the rows themselves.
    held: Any = None


@dataclass(eq=False)
class Position:
    """Each pass has its own. The loader's is that of the pass that last gave a batch."""

    epoch: int
    # Where the pass begins, which is 0 unless the run was resumed; and the steps handed out.
    start: int = 0
    step: int = 0
    # The state that the run was resumed from, in this epoch.
    loaded: Mapping[str, Any] | None = None
    is_on_old_plan: bool = False
    # The steps of this epoch that other ranks took. `start` and `step` count them too.
    earlier: tuple[Stint, ...] = ()
    # The epoch's first steps that a release planned with a collator's added tokens counted once in
    # a row, and not in each document. The rest of such an epoch is planned afresh.
    undercounted_steps: int = 0
    # Whether the pass may still be asked for batches.
    is_open: bool = False
    # The collator's state as of `step`, while the collator itself is a batch further on.
    collator: object = None
    # The collator's state when another pass took over.
    paused: object = None
    # A stream's `ReadAhead`, and its last `RankBatch` that was handed out.
    reader: Any = None
    last: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """The iterator stays with the original."""
        return vars(self) | {"is_open": False}

    def resumed_at(self, step: int) -> Position:
        """For another pass over the same plan."""
        plan = self.is_on_old_plan, self.earlier, self.undercounted_steps
        return Position(self.epoch, step, step, self.loaded, *plan)

    @property
    def is_past_first_batch(self) -> bool:
        return self.step > self.start + 1


class Sampler:
    """Keeps the position, and the collator's epoch and state with it."""

    def __init__(self, collator: CollateFn) -> None:
        self._collator: Any = collator
        self._position = Position(0)
        # Counts `set_epoch` and `load_state_dict`. A pass from before either moves nothing.
        self._resets = 0
        # The last pass that was under way when another took over.
        self._interrupted: Position | None = None

    def _next_position(self) -> Position:
        """Where a pass would begin now."""
        raise NotImplementedError

    def _remaining(self, position: Position) -> Iterator[Step]:
        raise NotImplementedError

    def _take(self, step: Step) -> list[Row]:
        raise NotImplementedError

    def _advance(self, position: Position, step: Step) -> None:
        position.step = step.number + 1

    def _finish(self, position: Position) -> None:
        """Called when a pass has given its last batch."""

    def _reset(self, position: Position) -> None:
        self._position, self._resets, self._interrupted = position, self._resets + 1, None

    def _position_to_save(self) -> Position:
        position, other = self._position, self._interrupted
        # Nothing tells a training loop that waits for an evaluation from a forgotten iterator.
        if other is not None and other is not position and other.is_open:
            warn(
                f"the state is for step {position.step} of epoch {position.epoch}, where the "
                f"latest pass is, but another is still open at step {other.step} of epoch "
                f"{other.epoch}; give each its own Loader, or delete an iterator that is done with"
            )
        return position

    @contextmanager
    def _pass(self, *, uses_collator: bool) -> Iterator[Pass]:
        """`uses_collator` says whether the collator's own epoch and state decide its batches."""
        interrupted, position = self._position, self._next_position()
        one = Pass(self, position, self._resets, uses_collator)
        one.take_over()
        if position.start == 0 and uses_collator:
            self._announce(position.epoch)
        position.is_open = True
        try:
            yield one
        except BaseException:
            position.is_open = False
            # After a look at the first batches, the pass that it interrupted counts again.
            was_behind = position.epoch == interrupted.epoch and position.step <= interrupted.step
            was_look = was_behind or not position.is_past_first_batch
            if self._position is position and interrupted.is_open and was_look:
                one._replace(position=interrupted).take_over()
            raise
        position.is_open = False
        if one.resets == self._resets:
            self._position = Position(position.epoch + 1)
        self._finish(position)

    def _announce(self, epoch: int) -> None:
        if hasattr(self._collator, "set_epoch"):
            self._collator.set_epoch(epoch)

    def _collator_state(self) -> object:
        is_stateful = hasattr(self._collator, "load_state_dict")
        return copy.deepcopy(self._collator.state_dict()) if is_stateful else None

    def _saved_collator_state(self) -> object:
        ahead = self._position.collator
        return self._collator_state() if ahead is None else ahead

    def _load_collator(self, state: object, epoch: int) -> None:
        if (state is None) == hasattr(self._collator, "load_state_dict"):
            raise ValueError(
                f"the state is for another kind of collator than {type(self._collator).__name__}; "
                f"use the same, or start the epoch again with set_epoch({epoch})"
            )
        if state is not None:
            # First by itself, so that a refusal leaves the collator's epoch as it was.
            self._collator.load_state_dict(state)
        self._announce(epoch)
        if state is not None:
            self._collator.load_state_dict(state)


class Pass(NamedTuple):
    """One iteration over a loader. Several may be open at once."""

    sampler: Sampler
    position: Position
    resets: int
    uses_collator: bool

    def take_over(self) -> None:
        """Makes its position the loader's, with the collator as this pass left it."""
        sampler, position, other = self.sampler, self.position, self.sampler._position
        if other is position or self.resets != sampler._resets:
            return
        if self.uses_collator and other.is_open:
            other.paused = sampler._collator_state()
        if self.uses_collator and position.is_open:
            is_stateful = hasattr(sampler._collator, "load_state_dict")
            if position.paused is not None or not is_stateful:
                sampler._load_collator(position.paused, position.epoch)
        if other.is_open and other.is_past_first_batch:
            sampler._interrupted = other
        sampler._position = position
