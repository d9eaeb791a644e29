"""The stored form of a loader's position."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

from fastcollate.errors import warn
from fastcollate.options import bounded
from fastcollate.sources.source import Identity
from fastcollate.states import check_version, differences

VERSION = 1


def write(
    epoch: int, step: int, settings: dict[str, Any], data: Identity, order: int, collator: object
) -> dict[str, Any]:
    state = {"version": VERSION, "epoch": epoch, "step": step, "settings": settings}
    return state | {"data": dict(data), "order": _seal(order, step), "collator": collator}


def _seal(order: int, step: int) -> int:
    """Covers the step too, so that one changed on disk does not pass for a position."""
    return zlib.crc32(json.dumps([order, step]).encode())


def position(state: Any, settings: dict[str, Any]) -> tuple[int, int]:
    """The epoch and the step of a state that is complete, and is for these settings."""
    check_version(state, "a Loader's state_dict()", VERSION)
    if ("stream" in state) != (settings["rows"] is None):
        kinds = ("a stream", "numbered rows")[:: 1 if "stream" in state else -1]
        raise ValueError(
            f"the state is for {kinds[0]}, but this Loader has {kinds[1]}; give it the same data"
        )
    try:
        epoch, step = bounded("epoch", state["epoch"], 0), bounded("step", state["step"], 0)
        saved = {name: state["settings"][name] for name in settings}
        if missing := {"data", "order", "collator"} - state.keys():
            raise KeyError(min(missing))
        if state["data"] is not None and set(state["data"].keys()) != {"sample", "lengths"}:
            raise KeyError("data")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(error) from error
    if changed := differences(settings, saved, settings):
        before, now = changed
        raise ValueError(
            f"the state is for {before}, but this Loader has {now}; make them the same, or start "
            f"the epoch again with set_epoch({epoch})"
        )
    return epoch, step


def _damaged(error: Exception) -> ValueError:
    return ValueError(f"the Loader's state is damaged ({error!r}); use an earlier checkpoint")


def check_stream(state: Mapping[str, Any]) -> None:
    """All that can be checked of a stream's state before its rows are read again."""
    try:
        if (stream := state["stream"]) is None:
            if state["step"] or state["order"] != _seal(0, 0):
                raise KeyError("stream")
            return
        bounded("window", stream["window"], 0, bits=32)
        bounded("used", stream["used"], 1)
        if "source" not in stream:
            raise KeyError("source")
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(error) from error


def has_data(state: Mapping[str, Any], data: Identity) -> bool:
    saved = state["data"] or {}
    return all(now is None or saved.get(name) in (None, now) for name, now in data.items())


def has_order(state: Mapping[str, Any], order: int) -> bool:
    return bool(state["order"] == _seal(order, state["step"]))


def warn_of_old_plan(extent: str, max_tokens: int | None) -> None:
    warn(
        "the state was saved by a version that planned batches by the ids alone, and the rows have "
        f"longer sequences. To give each row once, the rest of this {extent} keeps that plan, so "
        f"its batches may exceed max_tokens={max_tokens}"
    )
