"""Each known column's role and pad value, by its name. The table is in the Rust core."""

from __future__ import annotations

from typing import Literal

from fastcollate import _native

# `Role` in the core says what each means.
Role = Literal["Tokenizer", "LossMask", "PerToken", "Labels", "Decoder", "Lengths", "Positions"]

_TABLE = _native.known_columns()

IGNORE = -100
# Each column's pad value, unless the tokenizer decides it.
PAD_VALUES = {name: pad for name, _, pad in _TABLE if pad is not None}
# The names of the columns that hold images and videos.
MEDIA = frozenset(_native.MEDIA_COLUMNS)


def names(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, role, _ in _TABLE if role in roles)


def are_labels(name: object) -> bool:
    """Whether the name says that a column's integers are a loss's targets, as `ner_labels` does."""
    return isinstance(name, str) and _native.are_labels(name)
