"""Digests that tell one dataset from another without reading all of it."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Cell
from fastcollate.data.sources.source import Identity, Source, TokenColumn

_SAMPLED_ROWS = 64
_DEEPEST = 8
# With `thin`, a cell of more than `_LARGE_CELL` numbers is sampled down to about `_THINNED_CELL`.
_LARGE_CELL, _THINNED_CELL = 2**15, 2**10


def identify(source: Source, ids: str, *, is_stored: bool, thin: bool = False) -> Identity:
    """Fingerprints a dataset. `is_stored` says that its rows are not computed on each access."""
    sample = _sample(source, thin)
    if not is_stored:
        # Computed rows may be random, so their sample counts only if two reads agree.
        return {"sample": sample if sample == _sample(source, thin) else None, "lengths": None}
    try:
        (lengths,) = source.lengths([TokenColumn((ids,))])
    except RowError:  # Rows need no tokens when they are batched by count.
        return {"sample": sample, "lengths": None}
    checksum = zlib.crc32(np.ascontiguousarray(lengths.longest, "<i8").data)
    return {"sample": sample, "lengths": checksum}


def _sample(source: Source, thin: bool) -> str:
    size = min(len(source), _SAMPLED_ROWS)
    numbers = np.arange(size, dtype=np.int64) * (len(source) - 1) // max(size - 1, 1)
    digest = hashlib.blake2b(digest_size=8)
    for row in source.take(numbers) if size else ():
        for part in _spell(row, 0, thin):
            digest.update(part)
    return digest.hexdigest()


def _size(value: Cell) -> int:
    """Estimates how many numbers `value` holds, going by its first items."""
    if isinstance(value, bytes):
        return len(value)
    size = 1
    for _ in range(_DEEPEST):
        if not (isinstance(value, list | tuple) and value):
            break
        size, value = size * len(value), value[0]
    return size * math.prod(getattr(value, "shape", ())) if hasattr(value, "tolist") else size


def _spell(value: Cell, depth: int, thin: bool) -> Iterator[bytes]:
    if depth > _DEEPEST:
        return
    if thin and (size := _size(value)) > _LARGE_CELL:
        value = value[:: size // _THINNED_CELL]
        # An array of the shape (1, 80, 3000) is as large as before, so its items are thinned too.
        if _size(value) > _LARGE_CELL:
            value = list(value)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from _spell(str(name), depth, thin)
            yield from _spell(value[name], depth + 1, thin)
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        if set(map(type, value)) <= {bool, int, float}:
            yield _numbers(value)
        else:
            for item in value:
                yield from _spell(item, depth + 1, thin)
    elif isinstance(value, int | float):
        yield _numbers([value])
    elif isinstance(value, str | bytes):
        yield b"(%d)" % len(value)
        yield value.encode(errors="surrogatepass") if isinstance(value, str) else value
    elif hasattr(value, "__dict__") and depth == 0:
        yield from _spell(vars(value), depth, thin)


def _numbers(values: Cell) -> bytes:
    try:
        return np.array(values, "<f8").tobytes()
    except OverflowError:
        return repr(values).encode()
