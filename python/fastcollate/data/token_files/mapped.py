"""Memory-maps files, and pickles a mapped array as its file's name instead of its content."""

from __future__ import annotations

import mmap
import os
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.base.protocols import Array

# How many tokens are sampled to detect that a file has changed: in all, and at least in each shard.
# Each may cost a disk read.
_SAMPLED, _SAMPLED_IN_SHARD = 1024, 8


def map_file(path: str) -> Array:
    """The file's bytes, read-only. Unlike `np.memmap`, it does not keep the file open."""
    if os.path.getsize(path) == 0:
        return np.empty(0, np.uint8)
    try:
        return np.asarray(_native.MappedFile(os.path.realpath(path)))
    except OSError as error:
        raise type(error)(f"could not map {path}: {error}") from None


def by_name(arrays: Sequence[Array]) -> list[Array | dict[str, Any]]:
    """Replaces each mapped array with its path and place in the file, for pickling.

    Other arrays stay as they are. NumPy itself would pickle all the content of a `memmap`.
    """
    sampled = max(_SAMPLED // len(arrays), _SAMPLED_IN_SHARD)

    def place_of(array: Array) -> Array | dict[str, Any]:
        path, offset = _place_in_file(array)
        if not (path and os.path.isfile(path) and array.size and array.flags.c_contiguous):
            return array
        place = {"path": path, "dtype": array.dtype, "offset": offset, "count": len(array)}
        return place | {"sample": _sample(array, sampled), "sampled": sampled}

    return [place_of(array) for array in arrays]


def reopened(places: Sequence[Array | dict[str, Any]]) -> list[Array]:
    """Undoes `by_name`: maps the files again, and returns the arrays."""
    return [reopen(**one) if isinstance(one, dict) else np.asarray(one) for one in places]


def _place_in_file(array: Array) -> tuple[str | None, int]:
    """The file that the array maps, if any, and the position of its first byte there."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    offset = array.ctypes.data - root.ctypes.data
    owner: object = root.base
    if isinstance(owner, _native.MappedFile):
        return owner.filename, offset
    # What was written in mode "c" is not in the file.
    if isinstance(root, np.memmap) and isinstance(owner, mmap.mmap) and root.mode != "c":
        # A slice of a `memmap` keeps the `offset` of the whole.
        return root.filename and os.fspath(root.filename), root.offset + offset
    return None, 0


def reopen(
    path: str, dtype: np.dtype[Any], offset: int, count: int, sample: int, sampled: int = _SAMPLED
) -> Array:
    size = count * dtype.itemsize
    data = map_file(path)[offset : offset + size]
    if len(data) == size and _sample(data.view(dtype), sampled) == sample:
        return data.view(dtype)
    raise ValueError(f"{path} has changed since it was opened; open it again")


def _sample(array: Array, sampled: int) -> int:
    return zlib.crc32(array[:: max(len(array) // sampled, 1)].tobytes())
