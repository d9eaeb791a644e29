"""Reads the `.bin` and `.idx` files that Megatron and datatrove write.

The index is little-endian: a header; each sequence's length as int32; each sequence's first byte in
the `.bin` as int64; the first sequence of each document as int64; and, in a multimodal dataset, a
byte for each sequence.
"""

from __future__ import annotations

import os
import struct

import numpy as np

from fastcollate.protocols import Array
from fastcollate.sources.source import Numbers

# A mark, the version, the dtype's code, the sequences and the documents' boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_MARK, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def read(prefix: str) -> tuple[Array, Numbers]:
    """The mapped tokens, and the offsets of their sequences."""
    index, data = f"{prefix}.idx", f"{prefix}.bin"
    dtype, count = _read_header(index)
    lengths = np.fromfile(index, "<i4", count, offset=_HEADER.size)
    pointers = np.fromfile(index, "<i8", count, offset=_HEADER.size + 4 * count)
    offsets = np.zeros(count + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    if len(wrong := np.flatnonzero((lengths < 0) | (pointers != offsets[:-1] * dtype.itemsize))):
        at = wrong[0]
        raise ValueError(
            f"{index} is damaged: sequence {at} has {lengths[at]} tokens from byte {pointers[at]}, "
            f"but those before it end at byte {offsets[at] * dtype.itemsize}"
        )
    size, expected = os.path.getsize(data), int(offsets[-1]) * dtype.itemsize
    if size != expected:
        problem = "is cut short" if size < expected else "belongs to another index"
        raise ValueError(f"{data} {problem}: it has {size} bytes, but {index} lists {expected}")
    return np.memmap(data, dtype, "r") if size else np.empty(0, dtype), offsets


def _read_header(index: str) -> tuple[np.dtype[np.integer], int]:
    with open(index, "rb") as file:
        header, size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    if not _MARK.startswith(header[: len(_MARK)]):
        raise ValueError(f"{index} is not a Megatron index: it begins with {header[:9]!r}")
    if len(header) < _HEADER.size:
        raise ValueError(f"{index} is cut short: it has {size} bytes, less than a header")
    _, version, code, count, documents = _HEADER.unpack(header)
    if version != _VERSION:
        raise ValueError(f"{index} has version {version}, and only version {_VERSION} is known")
    if code not in _DTYPES:
        raise ValueError(f"{index} has the dtype code {code}; those of integers are {[*_DTYPES]}")
    if size < (expected := _HEADER.size + 12 * count + 8 * documents):
        raise ValueError(f"{index} is cut short: it has {size} bytes, and should have {expected}")
    return np.dtype(_DTYPES[code]), count
