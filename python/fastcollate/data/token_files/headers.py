"""Recognises the token files that begin with a header, and finds the tokens after it."""

from __future__ import annotations

import io
import math
import struct

import numpy as np

from fastcollate.base.protocols import Array

# llm.c's header is 256 int32. The first three are a magic number, a version and a count of tokens.
_LLMC_HEADER = struct.Struct("<iii1012x")
# The version and the dtype that go with each magic number.
_LLMC_SHARDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_LLMC_EVALUATION = 20240522
# NumPy reads no longer header than this.
_NPY_HEADER_BYTES = 10_016
# The first bytes of files that are often mistaken for flat tokens, and the message for each kind.
_NOT_TOKENS = {
    (b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08", b"\x28\xb5\x2f\xfd"): "compressed; decompress it",
    (b"PK\x03\x04",): "a zip archive, as np.savez and torch.save write; save it with np.save",
    (b"PAR1", b"ARROW1"): "a Parquet or Arrow file; open it with pyarrow or datasets",
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the file with git lfs pull",
}


def header_kind(array: Array) -> str | None:
    """`"llm.c"` or `"NumPy"` if the array's first bytes are the header of such a file."""
    start = array[:8].tobytes()
    if int.from_bytes(start[:4], "little") in (*_LLMC_SHARDS, _LLMC_EVALUATION):
        return "llm.c"
    return "NumPy" if start.startswith(np.lib.format.MAGIC_PREFIX) else None


def read(path: str, data: Array) -> Array | None:
    """The tokens among a file's bytes, or `None` if it has no header. NumPy's may have two axes."""
    start = data[:32].tobytes()
    for beginnings, problem in _NOT_TOKENS.items():
        if start.startswith(beginnings):
            raise ValueError(f"{path} is {problem}")
    if (kind := header_kind(data)) is None:
        return None
    offset, dtype, shape = (_llmc_layout if kind == "llm.c" else _npy_layout)(path, data)
    if len(data) != (expected := offset + math.prod(shape) * dtype.itemsize):
        problem = "is cut short" if len(data) < expected else "is too long"
        raise ValueError(
            f"{path} {problem}: it has {len(data)} bytes, but a header and its "
            f"{math.prod(shape)} tokens of {dtype} take {expected}"
        )
    return data[offset:].view(dtype).reshape(shape)


# The size of the header, and the tokens' dtype and shape.
_Layout = tuple[int, np.dtype[np.integer], tuple[int, ...]]


def _llmc_layout(path: str, data: Array) -> _Layout:
    if len(data) < _LLMC_HEADER.size:
        raise ValueError(f"{path} is cut short: it has {len(data)} bytes, less than a header")
    magic, version, count = _LLMC_HEADER.unpack_from(data.data)
    if magic == _LLMC_EVALUATION:
        raise ValueError(
            f"{path} is one of llm.c's evaluation files, which hold multiple-choice examples and "
            "are not supported; leave it out"
        )
    known, dtype = _LLMC_SHARDS[magic]
    if version != known:
        raise ValueError(f"{path} has version {version}, and only version {known} is known")
    return _LLMC_HEADER.size, np.dtype(dtype), (count,)


def _npy_layout(path: str, data: Array) -> _Layout:
    file, npy = io.BytesIO(data[:_NPY_HEADER_BYTES].tobytes()), np.lib.format
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except ValueError as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_fortran:
        raise ValueError(
            f"{path} holds {dtype} of the shape {shape}{' in Fortran order' * is_fortran}; "
            "save integers with one or two axes, in C order"
        )
    return file.tell(), dtype, shape
