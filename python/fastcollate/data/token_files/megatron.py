"""Reads the `.bin` and `.idx` files that Megatron, datatrove and fairseq write.

The index is little-endian: a header; each sequence's length as int32; each sequence's first byte in
the `.bin` as int64; the first sequence of each document as int64; and, in a multimodal dataset, a
mode byte for each sequence. fairseq's has no documents or modes, and no count of documents in its
header, so the size of an index tells whose it is.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from fastcollate.base.protocols import Array
from fastcollate.data.sources.source import Numbers
from fastcollate.data.token_files.mapped import map_file

# A mark, the version, the dtype's code and the number of sequences.
_HEADER = struct.Struct("<9sQBQ")
_MARK, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FAIRSEQ_DTYPES = {**_DTYPES, 9: "<u4", 10: "<u8"}


class _Index(NamedTuple):
    dtype: np.dtype[np.integer]
    lengths: Array
    pointers: Array
    # Each document's first sequence. `None` in fairseq's index, which has no documents.
    documents: Array | None
    # Empty unless the dataset is multimodal.
    modes: Array


def read(prefix: str, by_document: bool) -> tuple[Array, Numbers]:
    """The mapped tokens, and the offsets of their sequences or of their documents."""
    index_path, data_path = f"{prefix}.idx", f"{prefix}.bin"
    index = _read_index(index_path)
    offsets, data = _sequence_offsets(index, index_path), map_file(data_path)
    if len(data) != (expected := int(offsets[-1]) * index.dtype.itemsize):
        problem = "is cut short" if len(data) < expected else "belongs to another index"
        raise ValueError(
            f"{data_path} {problem}: it has {len(data)} bytes, but {index_path} lists {expected}"
        )
    if len(media := np.flatnonzero(index.modes)):
        raise ValueError(
            f"{index_path} is multimodal, which is not supported: sequence {media[0]} has the mode "
            f"{index.modes[media[0]]}, so it holds an image or other media, not token ids"
        )
    if by_document:
        offsets = offsets[_first_sequences(index, index_path)]
    return data.view(index.dtype), offsets


def _read_index(path: str) -> _Index:
    data = map_file(path)
    header, size = data[: _HEADER.size].tobytes(), len(data)
    if header.startswith(b"TNTIDX"):
        raise ValueError(
            f"{path} has the older 'lazy' or 'cached' format, which is not supported; preprocess "
            "the text again with --dataset-impl mmap"
        )
    if not _MARK.startswith(header[: len(_MARK)]):
        raise ValueError(f"{path} is not a Megatron index: it begins with {header[:9]!r}")
    if size < _HEADER.size:
        raise ValueError(f"{path} is cut short: it has {size} bytes, less than a header")
    _, version, code, count = _HEADER.unpack(header)
    if version != _VERSION:
        raise ValueError(f"{path} has version {version}, and only version {_VERSION} is known")
    is_fairseq = size == _HEADER.size + 12 * count
    if code not in (dtypes := _FAIRSEQ_DTYPES if is_fairseq else _DTYPES):
        raise ValueError(f"{path} has the dtype code {code}; those of integers are {[*dtypes]}")
    start = _HEADER.size if is_fairseq else _HEADER.size + 8
    boundaries = int.from_bytes(data[_HEADER.size : start].tobytes(), "little")
    end = start + 12 * count + 8 * boundaries
    if size < (expected := end + count if size > end else end):
        raise ValueError(f"{path} is cut short: it has {size} bytes, and should have {expected}")
    return _Index(
        np.dtype(dtypes[code]),
        lengths=np.frombuffer(data, "<i4", count, start),
        pointers=np.frombuffer(data, "<i8", count, start + 4 * count),
        documents=None if is_fairseq else data[start + 12 * count : end].view("<i8"),
        modes=data[end:].view(np.int8) if size == end + count else data[:0],
    )


def _sequence_offsets(index: _Index, path: str) -> Numbers:
    lengths, pointers, size = index.lengths, index.pointers, index.dtype.itemsize
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    if len(wrong := np.flatnonzero((lengths < 0) | (pointers != offsets[:-1] * size))):
        # Megatron's index may have been cut at just the size of fairseq's.
        problem = "is cut short or damaged" if index.documents is None else "is damaged"
        at = wrong[0]
        raise ValueError(
            f"{path} {problem}: sequence {at} has {lengths[at]} tokens from byte {pointers[at]}, "
            f"but those before it end at byte {offsets[at] * size}"
        )
    return offsets


def _first_sequences(index: _Index, path: str) -> Array:
    """The number of each document's first sequence, and then the number of sequences."""
    firsts, count = index.documents, len(index.lengths)
    if firsts is None:
        raise ValueError(f"{path} is fairseq's, and lists no documents; leave out documents=True")
    if not (len(firsts) and firsts[0] == 0 and firsts[-1] == count) or (np.diff(firsts) < 0).any():
        raise ValueError(
            f"the documents in {path} don't cover its {count} sequences in order; leave out "
            "documents=True to read the sequences"
        )
    return firsts
