"""How far a rank is through an epoch, for datasets and streams alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastcollate.data.loader.old_plans import NO_OLD_PLAN, OldPlan
from fastcollate.data.loader.settings import StepsAtWorldSize
from fastcollate.data.sources.source import Numbers


class Step(NamedTuple):
    """One batch of one rank, as planned."""

    epoch: int
    # The batch's number in this rank's epoch, and among the batches of all ranks.
    number: int
    batch: int
    rows: Numbers
    # True only for the rest of a resumed epoch that keeps an older plan.
    may_exceed_budget: bool
    # A stream's `RankBatch`, which holds the rows themselves.
    held: Any = None


@dataclass(eq=False)
class Position:
    """The progress of one pass. A loader reports that of the pass that last yielded a batch."""

    epoch: int
    # The step at which the pass begins, which is 0 unless the run was resumed.
    start: int = 0
    # The steps handed out in this epoch.
    step: int = 0
    # The stream's state that this epoch was resumed from.
    loaded: Mapping[str, Any] | None = None
    # The steps of this epoch that were taken before the plan changed, as with another world size.
    # `start` and `step` count them too.
    earlier: tuple[StepsAtWorldSize, ...] = ()
    old_plan: OldPlan = NO_OLD_PLAN
    # Whether the pass may still be asked for batches.
    is_open: bool = False
    # The collator's state as of `step`, while the collator itself is a batch further on.
    collator: object = None
    # The collator's state when another pass took over.
    paused: object = None
    # A stream's `ReadAhead`, and the last `RankBatch` that was handed out.
    reader: Any = None
    last: Any = None

    def resumed_at(self, step: int) -> Position:
        """The position for another pass over the same plan."""
        return Position(self.epoch, step, step, self.loaded, self.earlier, self.old_plan)

    @property
    def is_past_first_batch(self) -> bool:
        return self.step > self.start + 1
