"""Turns a cache's key into a file's name."""

from __future__ import annotations

import enum
import hashlib
import json
import os
import re
from collections.abc import Mapping

import numpy as np

from fastcollate.data.caching.fingerprints import fingerprint, is_tokenizer

_DEEPEST = 32
# JSON spells these two code points as it spells the one character that they encode in UTF-16.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def name_of(key: object, *, enums_by_value: bool = False) -> str:
    """Hashes `key` to hexadecimal digits, so that no text in it can act as part of a path.

    Files without `exact_key` were named with `enums_by_value`, under which `Color.RED` is `1`.
    """
    return hashlib.sha256(_spell(key, "key", 0, enums_by_value).encode()).hexdigest()[:32]


def _spell(value: object, place: str, depth: int, enums_by_value: bool) -> str:
    """Serializes `value`, so that only equivalent values match. Stored caches rely on this text."""

    def spell(part: object, suffix: str = "") -> str:
        return _spell(part, place + suffix, depth + 1, enums_by_value)

    if depth > _DEEPEST:
        raise ValueError(f"key nests more than {_DEEPEST} deep; does it contain itself?")
    if isinstance(value, enum.Enum):
        # A member of an `IntEnum` or a `StrEnum` equals its value.
        if enums_by_value or value == value.value:
            return spell(value.value)
        return f"enum({spell([type(value).__qualname__, value.name, value.value])})"
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)

    if isinstance(value, str) and _SURROGATE_PAIR.search(value):
        return f"text({value.encode(errors='surrogatepass').hex()})"
    if value is None or isinstance(value, bool | int | float | str):
        return json.dumps(value)
    if isinstance(value, bytes):
        return f"bytes({value.hex()})"
    if is_tokenizer(value):
        return f"tokenizer({fingerprint(value)})"
    if isinstance(value, Mapping):
        pairs = (f"{spell(name)}:{spell(value[name], f'[{name!r}]')}" for name in value)
        return f"{{{','.join(sorted(pairs))}}}"
    if isinstance(value, set | frozenset):
        return f"set({','.join(sorted(map(spell, value)))})"
    if isinstance(value, list | tuple):
        return f"[{','.join(spell(item, f'[{at}]') for at, item in enumerate(value))}]"
    raise ValueError(
        f"{place} is a {type(value).__name__}, whose content can't be followed; a key holds "
        "tokenizers, strings, numbers, paths and None, in lists, tuples, sets and dicts"
    )
