"""Tells apart the processes that collate with copies of one collator."""

from __future__ import annotations

import sys

# The slots: the collator's own process, any other that is no DataLoader worker, and the workers.
HOME, ELSEWHERE, _FIRST_WORKER = 0, 1, 2
_WORKER_SLOTS = 1021
SLOTS = _FIRST_WORKER + _WORKER_SLOTS


def worker_slot() -> int | None:
    """Loaders over data of different sizes get different slots, and so leave each other alone."""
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
    """This process's numbered name, if `multiprocessing` or its fork in `datasets` started it."""
    for library in map(sys.modules.get, ("multiprocessing", "multiprocess")):
        if library and library.parent_process():
            return str(library.current_process().name)
    return None
