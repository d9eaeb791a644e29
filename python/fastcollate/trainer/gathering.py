"""trl gathers a number for each row from all ranks, which under a budget have unequal rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator

from fastcollate.protocols import Column


@contextmanager
def gathering_unevenly(accelerator: Accelerator) -> Iterator[None]:
    """Meanwhile its `gather` takes tensors whose first axes differ."""
    gather = accelerator.gather

    def uneven(tensor: Column) -> Column:
        if not torch.is_tensor(tensor) or tensor.ndim == 0:
            return gather(tensor)
        counts = gather(torch.tensor([len(tensor)], device=tensor.device))
        most = int(counts.max())
        padded = torch.cat(
            [tensor.detach(), tensor.new_zeros(most - len(tensor), *tensor.shape[1:])]
        )
        return gather(padded)[
            (torch.arange(most, device=tensor.device) < counts[:, None]).flatten()
        ]

    accelerator.gather = uneven
    try:
        yield
    finally:
        del accelerator.gather
