"""Turns a cache's key into a file's name."""

from __future__ import annotations

import enum
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcollate.caching.fingerprints import fingerprint, is_tokenizer

_DEEPEST = 32


def name_of(key: Any) -> str:
    """Hexadecimal digits only, so that no text in the key can act as part of a path."""
    return hashlib.sha256(_spell(key, "key", 0).encode()).hexdigest()[:32]


def _spell(value: Any, place: str, depth: int) -> str:
    """Text that two values share only if they mean the same. Stored caches depend on it."""
    if depth > _DEEPEST:
        raise ValueError(f"key nests more than {_DEEPEST} deep; does it contain itself?")
    if isinstance(value, enum.Enum):
        return _spell(value.value, place, depth + 1)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)

    if value is None or isinstance(value, bool | int | float | str):
        return json.dumps(value)
    if isinstance(value, bytes):
        return f"bytes({value.hex()})"
    if is_tokenizer(value):
        return f"tokenizer({fingerprint(value)})"
    if isinstance(value, Mapping):
        pairs = (
            f"{_spell(name, place, depth + 1)}:{_spell(item, f'{place}[{name!r}]', depth + 1)}"
            for name, item in value.items()
        )
        return f"{{{','.join(sorted(pairs))}}}"
    if isinstance(value, set | frozenset):
        return f"set({','.join(sorted(_spell(item, place, depth + 1) for item in value))})"
    if isinstance(value, list | tuple):
        items = (_spell(item, f"{place}[{at}]", depth + 1) for at, item in enumerate(value))
        return f"[{','.join(items)}]"
    raise ValueError(
        f"{place} is a {type(value).__name__}, whose content can't be followed; a key holds "
        "tokenizers, strings, numbers, paths and None, in lists, tuples, sets and dicts"
    )
