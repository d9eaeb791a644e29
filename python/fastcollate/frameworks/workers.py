"""Carries a batch from a DataLoader's worker to the main process.

torch sends each tensor as a file of shared memory, which costs far more than collating it and holds
a file descriptor for as long as the tensor lives. So small batches go through the pipe as bytes,
and large ones in a shared block for each dtype.
"""

from __future__ import annotations

import sys
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fastcollate import _native
from fastcollate.base.protocols import Columns
from fastcollate.frameworks import handover
from fastcollate.frameworks.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor

    from fastcollate.frameworks.torch_block import Block

# The arguments of `_native.unshrink` for each column.
Shrunk: TypeAlias = dict[str, tuple[bytes, int, str, tuple[int, ...]]]

# The most bytes, after shrinking, that are faster through the pipe than through shared memory.
PIPE_LIMIT = 1 << 20


def send(batch: Batch) -> tuple[Columns, Shrunk, list[Block]]:
    """Splits a batch into columns to pickle, tensors to send as bytes, and shared-memory blocks."""
    if not sys.modules.get("torch"):
        return dict(batch), {}, []
    from fastcollate.frameworks import torch_block

    tensors = torch_block.plain_tensors(batch)
    others = {name: None if name in tensors else column for name, column in batch.items()}
    shrunk = _shrink(tensors)
    if shrunk is None:
        return others, {}, torch_block.pack(tensors, torch_block.shared)
    return others, shrunk, []


def _shrink(tensors: dict[str, Tensor]) -> Shrunk | None:
    shrunk: Shrunk = {}
    room = PIPE_LIMIT
    for name, tensor in tensors.items():
        array = tensor.numpy()
        if (array.size if array.dtype == np.int64 else array.nbytes) > room:
            return None
        data, code = _native.shrink(array)
        room -= len(data)
        shrunk[name] = (data, code, array.dtype.char, array.shape)
    return shrunk if room >= 0 else None


def receive(columns: Columns, shrunk: Shrunk, blocks: list[Block]) -> Batch:
    handover.register_pytrees()
    batch = Batch(columns)
    if shrunk:
        wrap = handover.wrapper("pt")
        batch.update({name: wrap(_native.unshrink(*column)) for name, column in shrunk.items()})
    if blocks:
        from fastcollate.frameworks.torch_block import views

        batch.update(views(blocks))
    return batch


# Used between processes only. Files get `Batch.__reduce__`, which holds no shared memory.
ForkingPickler.register(Batch, lambda batch: (receive, send(batch), batch._attributes()))
