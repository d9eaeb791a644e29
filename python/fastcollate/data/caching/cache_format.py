"""A cache's file: an Arrow IPC stream, then a trailer that shows it to be whole.

Readers of a stream stop at its end marker, so they never see the trailer.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import pyarrow as pa

from fastcollate.base.progress import Progress
from fastcollate.data.arrow_file import remove_abandoned, write_atomically

VERSION = 1
Part: TypeAlias = pa.Table | pa.RecordBatch

# The stream's size in bytes, its CRC-32, and a mark.
_TRAILER = struct.Struct("<QI12s")
_MARK = b"fastcollate\n"
_HEADER = b"fastcollate"
_BLOCK = 1 << 20


def write(
    path: Path,
    header: dict[str, Any],
    schema: pa.Schema,
    parts: Iterable[Part],
    rows: int | None,
) -> None:
    """Stores tables or record batches under `path`, all or nothing. The caller holds the lock.

    `rows` is the total number of rows, if it is known.
    """
    remove_abandoned(path)
    header = {"version": VERSION, "exact_key": True, **header}
    metadata = {**(schema.metadata or {}), _HEADER: json.dumps(header)}
    with closing(_with_progress(parts, rows)) as counted:
        write_atomically(path, schema.with_metadata(metadata), counted, _add_trailer)


def _with_progress(parts: Iterable[Part], rows: int | None) -> Generator[Part, None, None]:
    with Progress("Writing the cache", rows) as progress:
        for part in parts:
            yield part
            progress.advance(len(part))


def _add_trailer(file: BinaryIO) -> None:
    size = file.seek(0, os.SEEK_END)
    checksum = _checksum(file, size)
    file.seek(size)
    file.write(_TRAILER.pack(size, checksum, _MARK))
    file.flush()
    os.fsync(file.fileno())


def is_whole(path: Path) -> bool:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return False
    with file:
        size = file.seek(0, os.SEEK_END) - _TRAILER.size
        if size <= 0:
            return False
        file.seek(size)
        stated, checksum, mark = _TRAILER.unpack(file.read(_TRAILER.size))
        return bool((stated, mark) == (size, _MARK) and checksum == _checksum(file, size))


def _checksum(file: BinaryIO, size: int) -> int:
    file.seek(0)
    checksum = 0
    with Progress("Checking the cache", size, "B") as progress:
        for start in range(0, size, _BLOCK):
            checksum = zlib.crc32(block := file.read(min(_BLOCK, size - start)), checksum)
            progress.advance(len(block))
    return checksum


def read(path: Path) -> tuple[dict[str, Any], pa.Table]:
    """The header and the memory-mapped table of a file that is whole."""
    with pa.memory_map(str(path)) as source:
        reader = pa.ipc.open_stream(source)
        metadata = dict(reader.schema.metadata)
        header: dict[str, Any] = json.loads(metadata.pop(_HEADER))
        if header["version"] != VERSION:
            raise ValueError(
                f"{path} is a cache of version {header['version']}, and this fastcollate reads "
                f"up to version {VERSION}; upgrade fastcollate, or delete the file"
            )
        return header, reader.read_all().replace_schema_metadata(metadata or None)
