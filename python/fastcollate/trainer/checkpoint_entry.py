"""Our entry in a checkpoint's trainer_state.json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import TrainerState

from fastcollate.base.arguments import bounded
from fastcollate.base.state_versions import check_version, differences
from fastcollate.data.loader.old_plans import OldPlan
from fastcollate.data.loader.position import Position
from fastcollate.data.loader.saved_state import read_position
from fastcollate.data.loader.settings import StepsAtWorldSize

VERSION = 2
# The entry's key among the `stateful_callbacks`. As an `ExportableState`, our callback would be
# restored only on request, and then as a new object with no loader.
_KEY = "fastcollate"


class Place(NamedTuple):
    """A run's progress. `position` counts batches, and an optimizer step may take several."""

    position: Position
    # The optimizer's steps in this epoch.
    updates: int


class Entry(NamedTuple):
    # The settings that determine the batches, or `None` if the trainer's sampler makes them.
    batching: Mapping[str, Any] | None
    collator: Any
    # `None` in version 1, and for a run without a budget.
    place: Place | None
    # Whether the entry was saved by a release that used the "undercounted" plan of `old_plans`.
    is_undercounted: bool = False

    @classmethod
    def of(cls, state: TrainerState) -> Entry:
        if (saved := state.stateful_callbacks.get(_KEY)) is None:  # The run was not attached.
            return cls(None, None, None)
        check_version(saved, f"the checkpoint's {_KEY!r} state", VERSION)
        try:
            batching, place = saved["batching"], None
            if batching is not None:
                bounded("accumulation", batching["gradient_accumulation_steps"], 1)
                start = {"epoch": 0, "step": 0, "earlier": []}
                position, _ = read_position(start if saved["version"] == 1 else saved, batching)
                if saved["version"] > 1:
                    place = Place(position, bounded("updates", saved["updates"]))
            return cls(batching, saved["collator"], place, "undercounted_steps" not in saved)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"the checkpoint's {_KEY!r} state is damaged ({error!r})"
            raise ValueError(f"{problem}; use an earlier checkpoint") from error

    def write(self, state: TrainerState) -> None:
        try:
            json.dumps(self.collator)
        except TypeError as error:
            raise ValueError(
                f"the collator's state_dict() goes into trainer_state.json, but {error}; "
                "return only lists, dicts, strings and numbers"
            ) from error
        saved = {"version": VERSION, "batching": self.batching, "collator": self.collator}
        if self.place is not None:
            position, updates = self.place
            saved |= {"epoch": position.epoch, "step": position.step, "updates": updates}
            saved["earlier"] = [one._asdict() for one in position.earlier]
            saved["undercounted_steps"] = position.old_plan.undercounted_steps
        state.stateful_callbacks[_KEY] = saved

    def ranks(self, steps: int = 0) -> StepsAtWorldSize:
        """The world size when the checkpoint was saved, with a count of `steps`."""
        assert self.batching is not None
        return StepsAtWorldSize(self.batching["world_size"], self.batching["drop_last"], steps)

    def old_plan(self, steps: int) -> OldPlan:
        """Which of the first `steps` steps on a stream followed an older release's plan."""
        if self.is_undercounted or self.place is None:
            return OldPlan(undercounted_steps=steps)
        return self.place.position.old_plan

    def check_same(self, now: Mapping[str, Any] | None) -> None:
        if self.batching == now:
            return
        saved, now = self.batching or {}, now or {}
        names = (
            ("max_tokens", "pack") if not (saved and now) else {*saved, *now} - {"sample", "order"}
        )
        if changed := differences(sorted(names), saved, now):
            cause = ", but this run has ".join(changed)
        else:
            cause = "other rows, or a collator with different padding settings"
        raise ValueError(
            f"the checkpoint is for {cause}, so resuming would repeat some rows and miss others; "
            "make them the same, or set ignore_data_skip=True to start the epoch again"
        )
