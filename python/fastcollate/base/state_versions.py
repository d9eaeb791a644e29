"""Checks that apply to the saved states of collators, loaders and trainers alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def check_version(state: Any, what: str, latest: int) -> None:
    found = state.get("version") if isinstance(state, Mapping) else None
    if found not in range(1, latest + 1):
        raise ValueError(
            f"expected {what} of version {' or '.join(map(str, range(1, latest + 1)))}, found "
            f"version {found!r} in a {type(state).__name__}; a later version needs a later "
            "fastcollate"
        )


def differences(
    names: Iterable[str], saved: Mapping[str, Any], now: Mapping[str, Any]
) -> tuple[str, str] | None:
    """The settings that changed, as they were and as they are: `("seed=0", "seed=1")`."""
    changed = [name for name in names if saved.get(name) != now.get(name)]

    def spell(values: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={values.get(name)!r}" for name in changed)

    return (spell(saved), spell(now)) if changed else None
