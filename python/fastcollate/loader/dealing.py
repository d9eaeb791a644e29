"""Deals a stream's windows to ranks, and ends the epoch on all of them at the same step."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastcollate.loader.grouping import Groups
from fastcollate.loader.settings import Settings
from fastcollate.loader.sharding import even_out
from fastcollate.loader.windows import Window

# Rows left over are counted no further than this, since a stream may be endless.
_MOST_COUNTED = 10_000

# Rows, each with its number in the stream.
Numbered = list[tuple[int, Any]]


class Hand(NamedTuple):
    """One rank's rows for a step. After it, all ranks have had `used` units of `window`."""

    rows: Numbered
    window: Window
    used: int


class Round(NamedTuple):
    """The steps that a window completed, and the rows that the stream's end left without one."""

    hands: list[Hand]
    left_over: int = 0


class LeftOver(NamedTuple):
    rows: int
    is_exact: bool


def deal(windows: Iterable[Window], used: int, settings: Settings, rank: int) -> Iterator[Round]:
    """Units that don't fill a step wait for the next window's, so only the last step is short."""
    size = 1 if settings.max_tokens is not None else settings.batch_size or 1
    waiting: list[Numbered] = []
    window = None
    for window in windows:
        order, offsets = window.units.rows.tolist(), window.units.offsets.tolist()
        hands = []
        for unit in range(used, len(window.units)):
            numbers = order[offsets[unit] : offsets[unit + 1]]
            waiting.append([(window.first + at, window.rows[at]) for at in numbers])
            if len(waiting) == size * settings.world_size:
                mine = waiting[rank * size : (rank + 1) * size]
                hands.append(Hand([row for part in mine for row in part], window, unit + 1))
                waiting = []
        used = 0
        yield Round(hands)
    if window is None or not waiting:
        return
    rows = [row for part in waiting for row in part]
    if settings.drop_last or len(rows) < settings.world_size:
        yield Round([], len(rows))
        return
    starts = np.cumsum([0, *map(len, waiting)])[:-1:size]
    batches = Groups(np.arange(len(rows), dtype=np.int64), np.append(starts, len(rows)))
    last = even_out(batches, settings.world_size, drop_last=False)[rank]
    yield Round([Hand([rows[at] for at in last.tolist()], window, len(window.units))])


def alike(rounds: Iterator[Round]) -> Generator[Hand, None, LeftOver]:
    """For ranks that read the same stream, and so come to its end together."""
    left_over = 0
    for hands, rows in rounds:
        yield from hands
        left_over += rows
    return LeftOver(left_over, True)


def agreed(rounds: Iterator[Round]) -> Generator[Hand, None, LeftOver]:
    """For ranks with a stream each. They take as many steps as all have ready, and ask again."""
    ready: deque[Hand] = deque()
    left_over = 0
    while True:
        while not ready and (dealt := next(rounds, None)):
            ready.extend(dealt.hands)
            left_over += dealt.left_over
        if (steps := min(_from_all(len(ready)))) == 0:
            break
        for _ in range(steps):
            yield ready.popleft()
    left_over += sum(len(hand.rows) for hand in ready)
    while (dealt := next(rounds, None)) and left_over <= _MOST_COUNTED:
        left_over += dealt.left_over + sum(len(hand.rows) for hand in dealt.hands)
    counts, ends = zip(*_from_all((left_over, dealt is None)), strict=True)
    return LeftOver(sum(counts), all(ends))


def _from_all(value: Any) -> list[Any]:
    distributed = sys.modules["torch.distributed"]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
