"""Gives each batch its own random numbers, across workers, ranks and epochs.

A batch's numbers are named by (seed, epoch, rank, slot, start) and by its number in that stream.
The slot says who collates. A DataLoader restarts its workers with the same copy of the collator
each epoch, so the count of a slot's starts lives in memory that all copies share.
"""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import math
import multiprocessing
import operator
import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.ranks import joined

# The generator's key, and the batch's number, or `None` to let each row's tokens decide.
Draws = tuple[int, int, int | None]

STATE_VERSION = 1

# The slots: the collator's own process, any other that is no DataLoader worker, and the workers.
_HOME, _ELSEWHERE, _FIRST_WORKER = 0, 1, 2
_WORKER_SLOTS = 1021
_SLOTS = _FIRST_WORKER + _WORKER_SLOTS
# Ranks that were forked from one process share its memory, so each has a page of it. A page has a
# line for each slot, then one for the whole stream.
_PAGES = 16
_STARTS, _BATCHES, _OWNER = 0, 1, 2
_EPOCH, _GENERATION = 0, 1
_SHAPE = (_PAGES, _SLOTS + 1, 3)

_copies = itertools.count()


@dataclass
class _Position:
    """Where one process is in its stream."""

    # The process, the rank and the count of resets for which this holds.
    holds_for: tuple[int, int, int]
    key: tuple[int, int]
    epoch_key: tuple[int, int]
    # One element: the number of the next batch.
    counter: Any
    # Where another process shows its count to `state_dict`.
    published: Any


@dataclass
class Turn:
    """The place in a `Loader`'s run of the batch being collated, which then names its numbers.

    They so depend on nothing that was collated before, and a resumed run needs no count of it.
    """

    seed: int
    epoch: int
    batch: int
    # A collator may draw more than once for a batch.
    draws: int = 0

    def draw(self, seed: int | None, per_example: bool) -> Draws:
        if seed is not None and per_example:
            return (*_key(seed, self.epoch), None)
        self.draws += 1
        own = () if seed is None else (seed,)
        return (*_key(*own, self.seed, self.epoch, self.batch), self.draws - 1)


current_turn: ContextVar[Turn | None] = ContextVar("current_turn", default=None)


def _key(*parts: object) -> tuple[int, int]:
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=16).digest()
    return int.from_bytes(digest[:8], "little"), int.from_bytes(digest[8:], "little")


def _whole(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _unsigned(name: str, value: Any) -> int:
    if not 0 <= (number := _whole(name, value)) < 2**63:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {value!r}")
    return number


class Stream:
    def __init__(self, seed: int | None) -> None:
        self._seed = None if seed is None else _whole("seed", seed)
        self._attach(None, os.getpid(), None)

    def _attach(self, memory: Any, home: int, rank: int | None) -> None:
        if memory is None and self._seed is not None:
            memory = RawArray(ctypes.c_uint64, math.prod(_SHAPE))
        self._memory, self._home, self._inherited_rank = memory, home, rank
        self._pages = (
            np.zeros(_SHAPE, np.uint64)
            if memory is None
            else np.frombuffer(memory, np.uint64).reshape(_SHAPE)
        )
        self._position: _Position | None = None
        self._loaded: dict[str, Any] | None = None
        # Set if it was unpickled from a snapshot: how many others this process had unpickled.
        self._copy: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A new worker shares the memory. Any other copy gets a snapshot."""
        if get_spawning_popen() is not None and self._seed is not None:
            return {"seed": self._seed, "shared": (self._memory, self._home, self._rank())}
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._seed = state["seed"]
        self._attach(*state.get("shared", (None, os.getpid(), None)))
        if "shared" not in state:
            self._reset(state["epoch"], state["streams"])
            self._copy = next(_copies)

    def __deepcopy__(self, _memo: Any) -> Stream:
        copy, state = Stream(self._seed), self.state_dict()
        copy._reset(state["epoch"], state["streams"])
        copy._copy = self._copy
        return copy

    def _rank(self) -> int | None:
        if distributed := joined():
            return int(distributed.get_rank())
        named = os.environ.get("RANK")
        return int(named) if named and self._inherited_rank is None else self._inherited_rank

    def spend(self, framework: str, per_example: bool, kernel: Callable[[Draws], None]) -> None:
        if self._seed is None and per_example:
            raise ValueError("per_example=True needs a seed")
        if turn := current_turn.get():
            kernel(turn.draw(self._seed, per_example))
            return
        if self._seed is None:
            kernel((_global_draw(framework), 0, 0))
            return
        position = self._locate(self._seed)
        if per_example:
            kernel((*position.epoch_key, None))
            return
        batch = _native.fetch_add(position.counter, 0)
        try:
            kernel((*position.key, batch))
        except Exception:
            # Unless another thread has drawn since, in which case the order is lost anyway.
            if position.counter[0] == batch + 1:
                position.counter[0] = batch
            raise
        if position.published is not None:
            position.published[0] = batch + 1

    def _locate(self, seed: int) -> _Position:
        pid, rank = os.getpid(), self._rank() or 0
        now = (pid, rank, self._pages.item(rank % _PAGES, _SLOTS, _GENERATION))
        if self._position is not None and self._position.holds_for == now:
            return self._position
        page = self._pages[rank % _PAGES]
        slot = _worker_slot() or (_HOME if pid == self._home else _ELSEWHERE)
        line = page[slot]
        counter, published = line[_BATCHES : _BATCHES + 1], None
        if slot == _HOME:
            start = 0
        else:
            # A count that no process owns was loaded, and is to be continued.
            counter, published = counter * np.uint64(not line[_OWNER]), counter
            line[_OWNER] = pid
            start = _native.fetch_add(line, _STARTS)
        epoch = page.item(_SLOTS, _EPOCH)
        # Pools unpickle one snapshot again and again, and share no memory to count that in.
        child = self._copy is not None and _child_name()
        key = _key(seed, epoch, rank, slot, start, *([child, self._copy] if child else []))
        self._position = position = _Position(now, key, _key(seed, epoch), counter, published)
        return position

    def set_epoch(self, epoch: int) -> None:
        epoch = _unsigned("epoch", epoch)
        loaded, self._loaded = self._loaded, None
        # A resumed loop announces the epoch that it is in the middle of.
        if loaded is None or loaded["epoch"] != epoch or loaded != self.state_dict():
            self._reset(epoch, [])

    def _reset(self, epoch: int, streams: list[list[int]]) -> None:
        # A process that is no rank yet speaks for all that it may become or start.
        rank = self._rank()
        pages = self._pages if rank is None else self._pages[rank % _PAGES :][:1]
        pages[:, :_SLOTS] = 0
        for slot, start, batches in streams:
            pages[:, slot] = start, batches, 0
        pages[:, _SLOTS, _EPOCH] = epoch
        pages[:, _SLOTS, _GENERATION] += 1

    def state_dict(self) -> dict[str, Any]:
        alive = {os.getpid(), *(child.pid for child in multiprocessing.active_children())}
        page, streams = self._pages[(self._rank() or 0) % _PAGES], []
        for slot in np.flatnonzero(page[:_SLOTS, _STARTS] | page[:_SLOTS, _BATCHES]).tolist():
            starts, batches, owner = page[slot].tolist()
            is_running = owner in alive
            streams.append([slot, starts - is_running, batches if is_running or not owner else 0])
        epoch = page.item(_SLOTS, _EPOCH)
        return {"version": STATE_VERSION, "seed": self._seed, "epoch": epoch, "streams": streams}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION:
            raise ValueError(
                f"expected a collator's state_dict() of version {STATE_VERSION}, "
                f"found version {version!r}"
            )
        try:
            seed, epoch = state["seed"], _unsigned("epoch", state["epoch"])
            streams = [[_unsigned("a count", n) for n in line] for line in state["streams"]]
            if any(len(line) != 3 or line[0] >= _SLOTS for line in streams):
                raise ValueError("a stream is not [slot, start, batches]")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the collator's state is damaged: {error!r}") from error
        if seed != self._seed:
            raise ValueError(
                f"the state is for seed={seed}, but this collator has seed={self._seed}"
            )
        self._reset(epoch, streams)
        self._loaded = self.state_dict()


def _worker_slot() -> int | None:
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


def _child_name() -> str | None:
    """This process's numbered name, if `multiprocessing` or its fork in `datasets` started it."""
    for library in map(sys.modules.get, ("multiprocessing", "multiprocess")):
        if library and library.parent_process():
            return str(library.current_process().name)
    return None


def _global_draw(framework: str) -> int:
    """One number from the generator that `transformers.set_seed` seeds."""
    if framework == "pt":
        import torch

        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return int(np.random.random() * 2**53)
