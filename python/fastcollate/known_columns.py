"""What is known of a column from its name. The table itself is the core's."""

from __future__ import annotations

from typing import Literal

from fastcollate import _native

# `Role` in the core says what each means.
Role = Literal["Tokenizer", "LossMask", "PerToken", "Labels", "Decoder", "Lengths", "Positions"]

_TABLE = _native.known_columns()

# Each column's pad value, unless the tokenizer decides it.
PAD_VALUES = {name: pad for name, _, pad in _TABLE if pad is not None}
# Those of images and videos.
MEDIA = frozenset(_native.MEDIA_COLUMNS)


def names(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, role, _ in _TABLE if role in roles)
