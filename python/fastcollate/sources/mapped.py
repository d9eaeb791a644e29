"""Sends an array that maps a file to another process by the file's name."""

from __future__ import annotations

import mmap
import os
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcollate.protocols import Array

_SAMPLED = 1024


class ByName:
    """Pickles as the array that it holds. NumPy's own pickle of a `memmap` has all its content."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Callable[..., Array], tuple[Any, ...]]:
        array = root = self._array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if (
            not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap))
            # What was written in mode "c" is not in the file.
            or root.mode == "c"
            or not (root.filename and os.path.isfile(root.filename))
            or not (array.size and array.flags.c_contiguous)
        ):
            return np.asarray, (array,)
        # A slice of a `memmap` keeps the `offset` of the whole.
        offset = root.offset + array.ctypes.data - root.ctypes.data
        return _reopen, (os.fspath(root.filename), array.dtype, offset, len(array), _sample(array))


def _reopen(path: str, dtype: np.dtype[Any], offset: int, count: int, sample: int) -> Array:
    if os.path.getsize(path) >= offset + count * dtype.itemsize:
        array = np.memmap(path, dtype, "r", offset, (count,))
        if _sample(array) == sample:
            return array
    raise ValueError(f"{path} has changed since it was opened; open it again")


def _sample(array: Array) -> int:
    return zlib.crc32(array[:: max(len(array) // _SAMPLED, 1)].tobytes())
