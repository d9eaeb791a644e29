"""The Arrow file that holds a packed dataset, and the key that says which one."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
from datasets.table import MemoryMappedTable

from fastcollate.data.arrow_file import write_atomically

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
    write_atomically(path, schema.with_metadata({**schema.metadata, _KEY: key}), batches)
    return MemoryMappedTable.from_file(str(path))
