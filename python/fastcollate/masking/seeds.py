"""Gives each batch its own random numbers, across workers, ranks and epochs.

A batch's numbers are named by (seed, epoch, rank, slot, start) and by its number in that stream.
The slot says who collates. A DataLoader restarts its workers with the same copy of the collator
each epoch, so the count of a slot's starts lives in memory that all copies share.
"""

from __future__ import annotations

import ctypes
import hashlib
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

# The generator's key, and the batch's number, or `None` to let each row's tokens decide.
Draws = tuple[int, int, int | None]

STATE_VERSION = 1

# The slots: the collator's own process, any other that is no DataLoader worker, and the workers.
_HOME, _ELSEWHERE, _FIRST_WORKER = 0, 1, 2
_SLOTS = _FIRST_WORKER + 256
# The shared memory has a line for each slot, then one for the whole stream.
_STARTS, _BATCHES, _OWNER = 0, 1, 2
_EPOCH, _GENERATION = 0, 1
_SIZE = 3 * (_SLOTS + 1)


@dataclass
class _Position:
    """Where one process is in its stream."""

    # The process, the rank and the count of resets for which this holds.
    holds_for: tuple[int, int, int]
    slot: int
    key: tuple[int, int]
    epoch_key: tuple[int, int]
    # One element: the number of the next batch.
    counter: Any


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


def _key(*parts: int) -> tuple[int, int]:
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
        if memory is None:
            is_shared = self._seed is not None
            memory = RawArray(ctypes.c_uint64, _SIZE) if is_shared else bytearray(8 * _SIZE)
        self._memory, self._home, self._inherited_rank = memory, home, rank
        self._lines = np.frombuffer(memory, np.uint64).reshape(-1, 3)
        self._header = memoryview(self._lines[_SLOTS])
        self._position: _Position | None = None
        self._loaded: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A new worker shares the memory. Any other copy gets a snapshot."""
        if get_spawning_popen() is not None and self._seed is not None:
            return {"seed": self._seed, "shared": (self._memory, self._home, self._rank())}
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._seed = state["seed"]
        self._attach(*state.get("shared", (None, os.getpid(), None)))
        if "shared" not in state:
            self.load_state_dict(state)
            self._loaded = None

    def _rank(self) -> int:
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return int(distributed.get_rank())
        if self._inherited_rank is not None:
            return self._inherited_rank
        return int(os.environ.get("RANK") or 0)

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
        if position.slot != _HOME:
            self._lines[position.slot, _BATCHES] = batch + 1

    def _locate(self, seed: int) -> _Position:
        pid, rank, _ = now = (os.getpid(), self._rank(), self._header[_GENERATION])
        if self._position is not None and self._position.holds_for == now:
            return self._position
        data = sys.modules.get("torch.utils.data")
        if worker := data and data.get_worker_info():
            who = _FIRST_WORKER + worker.id
        else:
            who = _HOME if pid == self._home else _ELSEWHERE
        slot = min(who, _SLOTS - 1)
        line = self._lines[slot]
        if slot == _HOME:
            start, counter = 0, line[_BATCHES : _BATCHES + 1]
        else:
            # A count that no process owns was loaded, and is to be continued.
            counter = np.array([0 if line[_OWNER] else line[_BATCHES]], np.uint64)
            line[_OWNER] = pid
            start = _native.fetch_add(line, _STARTS)
        epoch = self._header[_EPOCH]
        key = _key(seed, epoch, rank, who, start)
        position = self._position = _Position(now, slot, key, _key(seed, epoch), counter)
        return position

    def set_epoch(self, epoch: int) -> None:
        epoch = _unsigned("epoch", epoch)
        loaded, self._loaded = self._loaded, None
        # A resumed loop announces the epoch that it is in the middle of.
        if loaded is None or loaded["epoch"] != epoch or loaded != self.state_dict():
            self._reset(epoch, [])

    def _reset(self, epoch: int, streams: list[list[int]]) -> None:
        self._lines[:_SLOTS] = 0
        for slot, start, batches in streams:
            self._lines[slot] = start, batches, 0
        self._header[_EPOCH] = epoch
        self._header[_GENERATION] += 1

    def state_dict(self) -> dict[str, Any]:
        alive = {child.pid for child in multiprocessing.active_children()}
        streams = []
        for slot, (starts, batches, owner) in enumerate(self._lines[:_SLOTS].tolist()):
            if owner in alive:
                streams.append([slot, starts - 1, batches])
            elif starts or batches:
                streams.append([slot, starts, 0 if owner else batches])
        epoch = self._header[_EPOCH]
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


def _global_draw(framework: str) -> int:
    """One number from the generator that `transformers.set_seed` seeds."""
    if framework == "pt":
        import torch

        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return int(np.random.random() * 2**53)
