"""Checks the value of an option. Each function takes the option's name first, for its error."""

from __future__ import annotations

import operator
from typing import Any

# Counts are clamped to this. A larger one has the same effect, and would overflow in Rust.
HUGE = 2**31


def integer(option: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ValueError(f"{option} must be an integer, not {value!r}") from None


def count(option: str, value: Any, least: int = 1) -> int:
    """Checks an integer that is only a limit, such as a width, and clamps it to `HUGE`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if number < least:
        raise ValueError(f"{option} must be an integer of at least {least}, not {value!r}")
    return min(number, HUGE)


def bounded(option: str, value: Any, least: int = 0, bits: int = 63) -> int:
    """Checks an integer whose exact value matters, such as an epoch. It is never clamped."""
    try:
        number = least - 1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = least - 1
    if not least <= number < 2**bits:
        raise ValueError(
            f"{option} must be an integer from {least} to 2**{bits} - 1, not {value!r}"
        )
    return number


def flag(option: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{option} must be True or False, not {value!r}")
    return bool(value)


def probability(option: str, value: Any) -> float:
    if value is None or isinstance(value, str) or not 0 <= value <= 1:
        raise ValueError(f"{option} must be between 0 and 1, not {value!r}")
    return float(value)
