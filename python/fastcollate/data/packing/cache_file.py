"""The Arrow file that holds a packed dataset, and the key that says which one."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
from datasets.table import MemoryMappedTable

from fastcollate import _native

_KEY = b"fastcollate"


def read(path: Path, key: str, packs: int) -> MemoryMappedTable | None:
    """The file's table, unless it is missing, has another key or was cut short."""
    try:
        with pa.memory_map(str(path)) as file:
            metadata = pa.ipc.open_stream(file).schema.metadata or {}
        if metadata.get(_KEY) != key.encode():
            return None
        table = MemoryMappedTable.from_file(str(path))
    except (OSError, pa.ArrowInvalid):
        return None
    # A stream that ends between two record batches looks whole.
    return table if table.num_rows == packs else None


def write(
    path: Path, key: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> MemoryMappedTable:
    """The file appears whole or not at all, even if several processes write it at once."""
    schema = schema.with_metadata({**schema.metadata, _KEY: key})
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"tmp-{uuid.uuid4().hex}")
    try:
        with (
            pa.OSFile(str(partial), "wb") as file,
            pa.ipc.new_stream(file, schema) as writer,
            # In pyarrow 21, `file.fileno()` fails.
            partial.open("ab") as same_file,
        ):
            for batch in batches:
                size = pa.ipc.get_record_batch_size(batch)
                _native.reserve_space(same_file.fileno(), file.tell(), size)
                writer.write_batch(batch)
                # The next one is then built in the same memory, which is still in the CPU's cache.
                del batch
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return MemoryMappedTable.from_file(str(path))
