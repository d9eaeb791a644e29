"""Digests that tell one dataset from another without reading all of it."""

from __future__ import annotations

import dataclasses
import hashlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastcollate.loader.sources import Source

_SAMPLED_ROWS = 64
_DEEPEST = 8


def identify(source: Source, column: str) -> dict[str, Any]:
    """The same for the same rows in any container. What can't be known is `None`."""
    sample = _sample(source)
    # Rows that are computed may be random, and then they say nothing.
    is_steady = source.is_stored or sample == _sample(source)
    return {"sample": sample if is_steady else None, "lengths": _lengths(source, column)}


def _sample(source: Source) -> str:
    size = min(source.count, _SAMPLED_ROWS)
    numbers = np.arange(size, dtype=np.int64) * (source.count - 1) // max(size - 1, 1)
    digest = hashlib.blake2b(digest_size=8)
    for row in source.take(numbers) if size else ():
        for part in _spell(row, 0):
            digest.update(part)
    return digest.hexdigest()


def _lengths(source: Source, column: str) -> int | None:
    if not source.is_stored:
        return None
    try:
        return zlib.crc32(np.ascontiguousarray(source.lengths(column), "<i8").data)
    except ValueError:  # Rows need no tokens when they are batched by count.
        return None


def _spell(value: Any, depth: int) -> Iterator[bytes]:
    if depth > _DEEPEST:
        return
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from _spell(str(name), depth)
            yield from _spell(value[name], depth + 1)
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        if set(map(type, value)) <= {bool, int, float}:
            yield _numbers(value)
        else:
            for item in value:
                yield from _spell(item, depth + 1)
    elif isinstance(value, int | float):
        yield _numbers([value])
    elif isinstance(value, str | bytes):
        yield b"(%d)" % len(value)
        yield value.encode(errors="surrogatepass") if isinstance(value, str) else value
    elif hasattr(value, "__dict__") and depth == 0:
        yield from _spell(vars(value), depth)


def _numbers(values: Any) -> bytes:
    try:
        return np.array(values, "<f8").tobytes()
    except OverflowError:
        return repr(values).encode()
