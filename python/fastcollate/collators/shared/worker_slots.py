"""Tells apart the processes that collate with copies of one collator."""

from __future__ import annotations

import sys

# A slot is an index into `MaskStream`'s shared counters. Slot 0 is the process that created the
# collator, 1 is any other process but a DataLoader's worker, and the rest are for those workers.
CREATOR_SLOT, OTHER_PROCESS_SLOT, _FIRST_WORKER = 0, 1, 2
_WORKER_SLOTS = 1021
SLOTS = _FIRST_WORKER + _WORKER_SLOTS


def worker_slot() -> int | None:
    """This worker's slot, or `None` outside a worker.

    It depends on the dataset's length, so that the workers of two loaders rarely share a slot.
    """
    data = sys.modules.get("torch.utils.data")
    if not (worker := data and data.get_worker_info()):
        return None
    try:
        size = len(worker.dataset)
    except TypeError:
        size = 0
    # The multiplier spreads sizes that are close together over the slots.
    return int(_FIRST_WORKER + (631 * size + worker.id) % _WORKER_SLOTS)


def child_name() -> str | None:
    """This process's name, if `multiprocessing` or `multiprocess` (as in `datasets`) started it."""
    for library in map(sys.modules.get, ("multiprocessing", "multiprocess")):
        if library and library.parent_process():
            return str(library.current_process().name)
    return None
