"""Writes an Arrow file that appears whole or not at all, even if several processes write it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from fastcollate import _native


def write_atomically(
    path: Path,
    schema: pa.Schema,
    parts: Iterable[pa.Table | pa.RecordBatch],
    finish: Callable[[BinaryIO], None] | None = None,
) -> None:
    """Writes an IPC stream, the only format that `datasets` maps, and then renames it to `path`.

    `finish` gets the complete file before it is renamed, and may append to it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        # In pyarrow 21, an `OSFile` has no working `fileno()`, so the file is opened twice.
        with partial.open("x+b") as file:
            with pa.OSFile(str(partial), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
                for part in parts:
                    if isinstance(part, pa.RecordBatch):
                        size = pa.ipc.get_record_batch_size(part)
                        _native.reserve_space(file.fileno(), sink.tell(), size)
                    writer.write(part)
                    # The next part is then built in the same memory, which is in the CPU's cache.
                    del part
            if finish is not None:
                finish(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned(path: Path) -> None:
    """Removes the partial files of killed writers. No writer of `path` may still be running."""
    for abandoned in path.parent.glob(f"{path.stem}.*.partial"):
        abandoned.unlink(missing_ok=True)
