"""Finds out whether this process is one of several ranks, without importing torch."""

from __future__ import annotations

import sys
from typing import Any


def distributed_if_initialized() -> Any:
    """`torch.distributed` if this process has joined a group, and else `None`."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None
