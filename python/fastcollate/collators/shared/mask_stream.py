"""Gives each batch its own random numbers, across workers, ranks and epochs.

A stream of random numbers is identified by (seed, epoch, rank, slot, start), and a batch by its
index in that stream. The slot says which process collates, and the start says how often that slot
was started before. A DataLoader restarts its workers with the same copy of the collator each epoch,
so the count of a slot's starts lives in memory that all copies share.
"""

from __future__ import annotations

import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.base.arguments import bounded, integer
from fastcollate.base.ranks import distributed_if_initialized
from fastcollate.base.state_versions import check_version
from fastcollate.collators.shared.draws import Draws, current_batch_seed, global_draw, key_of
from fastcollate.collators.shared.shared_memory import shared_bytes
from fastcollate.collators.shared.worker_slots import (
    CREATOR_SLOT,
    OTHER_PROCESS_SLOT,
    SLOTS,
    child_name,
    worker_slot,
)

STATE_VERSION = 1

# Ranks that were forked from one process share its memory, so each has a page of it. A page has a
# line for each slot, then one for the whole stream.
_PAGES = 16
_STARTS, _BATCHES, _OWNER = 0, 1, 2
_EPOCH, _GENERATION = 0, 1
_SHAPE = (_PAGES, SLOTS + 1, 3)

_copies = itertools.count()


@dataclass
class _Position:
    """Where one process is in its stream."""

    # The process, the rank and the count of resets for which this holds.
    holds_for: tuple[int, int, int]
    key: tuple[int, int]
    epoch_key: tuple[int, int]
    # One element: the number of the next batch.
    counter: NDArray[np.uint64]
    # The shared counter to which a worker or other child reports its batches, for `state_dict`.
    published: NDArray[np.uint64] | None


class MaskStream:
    """A collator's seed, and how far each of its copies has drawn."""

    def __init__(self, seed: int | None) -> None:
        self._seed = None if seed is None else integer("seed", seed)
        self._attach(None, os.getpid(), None)

    def _attach(self, memory: Any, home: int, rank: int | None) -> None:
        if memory is None and self._seed is not None:
            memory = shared_bytes(8 * math.prod(_SHAPE))
        self._memory, self._home, self._inherited_rank = memory, home, rank
        self._pages = (
            np.zeros(_SHAPE, np.uint64)
            if memory is None
            else np.frombuffer(memory, np.uint64).reshape(_SHAPE)
        )
        self._position: _Position | None = None
        self._loaded: dict[str, Any] | None = None
        # In a stream unpickled from a snapshot: how many such streams this process had unpickled
        # before. Otherwise `None`.
        self._copy: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain dict, for `unpickled`.

        A new worker shares the memory. Any other copy gets a snapshot.
        """
        if get_spawning_popen() is not None and self._seed is not None:
            shared = self._memory, self._home, self._rank()
            return dict, ({"seed": self._seed, "shared": shared},)
        return dict, (self.state_dict(),)

    @classmethod
    def unpickled(cls, state: dict[str, Any]) -> MaskStream:
        stream = object.__new__(cls)
        stream.__setstate__(state)
        return stream

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._seed = state["seed"]
        self._attach(*state.get("shared", (None, os.getpid(), None)))
        if "shared" not in state:
            self._reset(state["epoch"], state["streams"])
            self._copy = next(_copies)

    def __deepcopy__(self, _memo: object) -> MaskStream:
        copy, state = MaskStream(self._seed), self.state_dict()
        copy._reset(state["epoch"], state["streams"])
        copy._copy = self._copy
        return copy

    def _rank(self) -> int | None:
        if distributed := distributed_if_initialized():
            return int(distributed.get_rank())
        named = os.environ.get("RANK")
        return int(named) if named and self._inherited_rank is None else self._inherited_rank

    def spend(self, framework: str, per_example: bool, kernel: Callable[[Draws], None]) -> None:
        if self._seed is None and per_example:
            raise ValueError("per_example=True needs a seed")
        if batch_seed := current_batch_seed.get():
            kernel(batch_seed.draw(self._seed, per_example))
            return
        if self._seed is None:
            kernel((global_draw(framework), 0, 0))
            return
        position = self._locate(self._seed)
        if per_example:
            kernel((*position.epoch_key, None))
            return
        batch = _native.fetch_add(position.counter, 0)
        try:
            kernel((*position.key, batch))
        except Exception:
            # Rewinds the counter, unless another thread has drawn since and so the order is lost.
            if position.counter[0] == batch + 1:
                position.counter[0] = batch
            raise
        if position.published is not None:
            position.published[0] = batch + 1

    def _locate(self, seed: int) -> _Position:
        pid, rank = os.getpid(), self._rank() or 0
        now = (pid, rank, self._pages.item(rank % _PAGES, SLOTS, _GENERATION))
        if self._position is not None and self._position.holds_for == now:
            return self._position
        page = self._pages[rank % _PAGES]
        slot = worker_slot() or (CREATOR_SLOT if pid == self._home else OTHER_PROCESS_SLOT)
        line = page[slot]
        counter, published = line[_BATCHES : _BATCHES + 1], None
        if slot == CREATOR_SLOT:
            start = 0
        else:
            # A count with no owner comes from a saved state, and is continued. Others restart at 0.
            counter, published = counter * np.uint64(not line[_OWNER]), counter
            line[_OWNER] = pid
            start = _native.fetch_add(line, _STARTS)
        epoch = page.item(SLOTS, _EPOCH)
        # Process pools unpickle one snapshot many times, with no shared memory to count starts in.
        # So the key also includes the process's name and the copy's number.
        child = self._copy is not None and child_name()
        key = key_of(seed, epoch, rank, slot, start, *([child, self._copy] if child else []))
        self._position = position = _Position(now, key, key_of(seed, epoch), counter, published)
        return position

    def set_epoch(self, epoch: int) -> None:
        epoch = bounded("epoch", epoch)
        loaded, self._loaded = self._loaded, None
        # A resumed loop calls `set_epoch` with the loaded epoch, which must keep the loaded state.
        if loaded is None or loaded["epoch"] != epoch or loaded != self.state_dict():
            self._reset(epoch, [])

    def _reset(self, epoch: int, streams: list[list[int]]) -> None:
        # Until a process has a rank, it resets every page: it may later become any rank, or fork
        # ranks that share its memory.
        rank = self._rank()
        pages = self._pages if rank is None else self._pages[rank % _PAGES :][:1]
        pages[:, :SLOTS] = 0
        for slot, start, batches in streams:
            pages[:, slot] = start, batches, 0
        pages[:, SLOTS, _EPOCH] = epoch
        pages[:, SLOTS, _GENERATION] += 1

    def state_dict(self) -> dict[str, Any]:
        alive = {os.getpid(), *(child.pid for child in multiprocessing.active_children())}
        page, streams = self._pages[(self._rank() or 0) % _PAGES], []
        for slot in np.flatnonzero(page[:SLOTS, _STARTS] | page[:SLOTS, _BATCHES]).tolist():
            starts, batches, owner = page[slot].tolist()
            is_running = owner in alive
            streams.append([slot, starts - is_running, batches if is_running or not owner else 0])
        epoch = page.item(SLOTS, _EPOCH)
        return {"version": STATE_VERSION, "seed": self._seed, "epoch": epoch, "streams": streams}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state, "a collator's state_dict()", STATE_VERSION)
        try:
            seed, epoch = state["seed"], bounded("epoch", state["epoch"])
            streams = [[bounded("a count", n) for n in line] for line in state["streams"]]
            if any(len(line) != 3 or line[0] >= SLOTS for line in streams):
                raise ValueError("a stream is not [slot, start, batches]")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the collator's state is damaged: {error!r}") from error
        if seed != self._seed:
            raise ValueError(
                f"the state is for seed={seed}, but this collator has seed={self._seed}"
            )
        self._reset(epoch, streams)
        self._loaded = self.state_dict()
