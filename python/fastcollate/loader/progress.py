"""How far a rank is through an epoch, for datasets and streams alike."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastcollate.loader.grouping import Numbers


class Step(NamedTuple):
    epoch: int
    # Its place in this rank's epoch, and among the batches of all ranks.
    number: int
    batch: int
    rows: Numbers
    # A stream's `Hand`, which holds the rows themselves.
    hand: Any = None


@dataclasses.dataclass
class Position:
    """Replaced whenever it is set from outside, so that an older pass can no longer move it."""

    epoch: int
    # Where a pass begins: 0, unless the run was resumed.
    start: int = 0
    # The steps handed out.
    step: int = 0
    # A collator's state as of `step`, while the collator itself is a batch further on.
    collator: Any = None
    # A stream's `Place`.
    place: Any = None


class Progress:
    """Keeps the position, and the collator's epoch and state with it."""

    def __init__(self, collator: Any) -> None:
        self._collator = collator
        self._position = Position(0)

    def _finish(self, position: Position) -> None:
        if position is self._position:
            self._position = Position(position.epoch + 1)

    def _announce(self, epoch: int) -> None:
        if hasattr(self._collator, "set_epoch"):
            self._collator.set_epoch(epoch)

    def _collator_state(self) -> Any:
        is_stateful = hasattr(self._collator, "load_state_dict")
        return copy.deepcopy(self._collator.state_dict()) if is_stateful else None

    def _load_collator(self, state: Mapping[str, Any], epoch: int) -> None:
        if (state["collator"] is None) == hasattr(self._collator, "load_state_dict"):
            raise ValueError(
                f"the state is for another kind of collator than {type(self._collator).__name__}; "
                f"use the same, or start the epoch again with set_epoch({epoch})"
            )
        if state["collator"] is not None:
            # First by itself, so that a refusal leaves the collator's epoch as it was.
            self._collator.load_state_dict(state["collator"])
        self._announce(epoch)
        if state["collator"] is not None:
            self._collator.load_state_dict(state["collator"])
