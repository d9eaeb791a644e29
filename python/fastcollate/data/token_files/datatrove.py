"""Reads datatrove's `.ds` files.

Beside the tokens, `.ds.index` has the position after each document as uint64. The first line of the
optional `.ds.metadata` ends in a token's size, as in `gpt2|2`.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fastcollate.base.protocols import Array
from fastcollate.data.sources.source import Numbers
from fastcollate.data.token_files.mapped import map_file


def read(path: str) -> tuple[Array, Numbers]:
    """The mapped tokens, and the offsets of their documents."""
    index_path = f"{path}.index"
    index, data = map_file(index_path), map_file(path)
    if len(index) % 8:
        raise ValueError(f"{index_path} is cut short: its {len(index)} bytes are not whole uint64")
    offsets = np.concatenate([[0], index.view("<i8")])
    if len(falls := np.flatnonzero(offsets[1:] < offsets[:-1])):
        at = falls[0]
        raise ValueError(
            f"{index_path} is damaged: document {at} would run from {offsets[at]} to "
            f"{offsets[at + 1]}"
        )
    count, sizes = int(offsets[-1]), _token_sizes(path)
    for size in sizes:
        if len(data) == count * size:
            return data.view(f"<u{size}"), offsets
    raise ValueError(
        f"{path} or its index is cut short, or they don't belong together: it has {len(data)} "
        f"bytes, but {index_path} lists {count} tokens of {' or '.join(map(str, sizes))} bytes"
    )


def _token_sizes(path: str) -> list[int]:
    """How many bytes a token may have."""
    metadata = Path(f"{path}.metadata")
    line = metadata.read_bytes().partition(b"\n")[0].strip() if metadata.is_file() else b""
    return [size for size in (2, 4) if line.endswith(b"|%d" % size)] or [2, 4]
