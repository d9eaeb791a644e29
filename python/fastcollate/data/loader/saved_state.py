"""The stored form of a loader's position."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

from fastcollate.base.arguments import bounded, flag
from fastcollate.base.state_versions import check_version, differences
from fastcollate.data.loader.old_plans import OldPlan
from fastcollate.data.loader.position import Position
from fastcollate.data.loader.settings import Settings, StepsAtWorldSize, count_steps
from fastcollate.data.sources.source import Identity

VERSION = 2
# The settings that a state of version 1 lacks, with the values that it implies.
_ADDED = {"balance": False, "repack": False, "mixture": None}


def write(
    position: Position, settings: dict[str, Any], data: Identity, order: int, collator: object
) -> dict[str, Any]:
    undercounted = position.old_plan.undercounted_steps
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "earlier": [one._asdict() for one in position.earlier],
        "settings": settings,
        "data": dict(data),
        "order": seal(order, position.step),
        "collator": collator,
        **({"undercounted_steps": undercounted} if undercounted else {}),
    }


def seal(order: int, step: int) -> int:
    """A checksum of the plan and the step, so that a step that was changed on disk is refused."""
    return zlib.crc32(json.dumps([order, step]).encode())


def read(
    state: Any, settings: dict[str, Any], frees_drop_last: bool = False
) -> tuple[Position, StepsAtWorldSize]:
    """A state's position, and the world size and steps of the ranks that saved it.

    The state must be complete and match `settings`, except for the world size. `drop_last` may
    differ if the world size does, or with `frees_drop_last`.
    """
    check_version(state, "a Loader's state_dict()", VERSION)
    if ("stream" in state) != (settings["rows"] is None):
        kinds = ("a stream", "numbered rows")[:: 1 if "stream" in state else -1]
        raise ValueError(
            f"the state is for {kinds[0]}, but this Loader has {kinds[1]}; give it the same data"
        )
    try:
        is_version_1 = state["version"] == 1
        given = {**_ADDED, **state["settings"]} if is_version_1 else state["settings"]
        saved = {name: given[name] for name in settings}
        found, last = read_position({**state, "earlier": []} if is_version_1 else state, saved)
        if missing := {"data", "order", "collator"} - state.keys():
            raise KeyError(min(missing))
        if state["data"] is not None and set(state["data"].keys()) != {"sample", "lengths"}:
            raise KeyError("data")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(error) from error
    is_sharded = (saved.get("shard"), settings.get("shard")) != (None, None)
    is_free = (saved["world_size"] != settings["world_size"] or frees_drop_last) and not is_sharded
    names = [name for name in settings if not (is_free and name in StepsAtWorldSize._fields)]
    if changed := differences(names, saved, settings):
        before, now = changed
        raise ValueError(
            f"the state is for {before}, but this Loader has {now}; make them the same, or start "
            f"the epoch again with set_epoch({found.epoch})"
        )
    return found, last


def read_position(
    saved: Mapping[str, Any], ranks: Mapping[str, Any]
) -> tuple[Position, StepsAtWorldSize]:
    """Checks and returns a saved position, and the steps taken at the saved world size.

    `saved` has `epoch`, `step` and `earlier`, and `ranks` has `world_size` and `drop_last`.
    """

    def steps_at(of: Mapping[str, Any], steps: int) -> StepsAtWorldSize:
        world_size = bounded("world_size", of["world_size"], 1, bits=31)
        return StepsAtWorldSize(
            world_size, flag("drop_last", of["drop_last"]), bounded("steps", steps)
        )

    if not isinstance(saved["earlier"], list):
        raise TypeError("earlier")
    earlier = tuple(steps_at(one, one["steps"]) for one in saved["earlier"])
    epoch, step = bounded("epoch", saved["epoch"]), bounded("step", saved["step"])
    undercounted = bounded("undercounted_steps", saved.get("undercounted_steps", 0))
    found = Position(epoch, step, step, earlier=earlier, old_plan=OldPlan(False, undercounted))
    return found, steps_at(ranks, step - count_steps(earlier))


def hand_over(position: Position, last: StepsAtWorldSize, settings: Settings) -> None:
    """Adds `last` to `position.earlier`, if the world size or `drop_last` has changed since."""
    if last.apply_to(settings) != settings and last.steps:
        position.earlier = (*position.earlier, last)


def damaged(error: Exception) -> ValueError:
    return ValueError(f"the Loader's state is damaged ({error!r}); use an earlier checkpoint")


def check_stream(state: Mapping[str, Any]) -> None:
    """Checks as much of a stream's state as is possible before its rows are read again."""
    try:
        if (stream := state["stream"]) is None:
            if state["step"] or state["order"] != seal(0, 0):
                raise KeyError("stream")
            return
        bounded("window", stream["window"], 0, bits=32)
        bounded("used", stream["used"], 1)
        bounded("undercounted", stream.get("undercounted", 0))
        if "source" not in stream:
            raise KeyError("source")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(error) from error


def has_data(state: Mapping[str, Any], data: Identity) -> bool:
    saved = state["data"] or {}
    return all(now is None or saved.get(name) in (None, now) for name, now in data.items())


def has_order(state: Mapping[str, Any], order: int | None) -> bool:
    return order is not None and bool(state["order"] == seal(order, state["step"]))
