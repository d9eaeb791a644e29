"""Buffers a stream's steps, so that several passes can share one read of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from itertools import count

from fastcollate.data.loader.position import Position, Step
from fastcollate.data.loader.stream_plan import LeftOver

# How far a pass may get ahead of another. It is counted in steps, so that all ranks agree.
KEPT_STEPS = 8


class ReadAhead:
    """The steps that were read, and that some pass may still ask for."""

    def __init__(self, steps: Generator[Step, None, LeftOver], first: int) -> None:
        self._steps, self._kept = steps, deque[Step]()
        self._passes: list[Position] = []
        # The number of `_kept[0]`.
        self._first = first
        self._has_failed = False
        self.left_over: LeftOver | None = None

    def can_start_again(self, number: int) -> bool:
        is_in_use = any(position.is_open for position in self._passes)
        return number == self._first and not (is_in_use or self._has_failed)

    def steps(self, position: Position) -> Iterator[Step]:
        self._passes = [*(other for other in self._passes if other.is_open), position]
        for number in count(position.start):
            if number < self._first:
                raise ValueError(
                    f"another pass took more than {KEPT_STEPS} batches of a stream that can be "
                    "read only once, and this pass would miss them; pass an IterableDataset, or "
                    "an object whose __iter__ starts afresh"
                )
            if number == self._first + len(self._kept) and not self._read():
                return
            yield self._kept[number - self._first]

    def forget(self, step: int, start: int) -> None:
        """Drops the buffered steps before `step`.

        It keeps those that an open pass, or a new one from `start`, needs within `KEPT_STEPS`.
        """
        wanted = (start, *(position.step for position in self._passes if position.is_open))
        first = min((number for number in wanted if number >= step - KEPT_STEPS), default=step)
        while self._first < first:
            self._kept.popleft()
            self._first += 1

    def _read(self) -> bool:
        if self._has_failed:
            raise ValueError(
                "reading the stream failed earlier, and the rows that were held are gone; make a "
                "new Loader, and load this one's state_dict() into it"
            )
        if self.left_over is None:
            try:
                self._kept.append(next(self._steps))
            except StopIteration as end:
                self.left_over = end.value
            except BaseException:
                self._has_failed = True
                raise
        return self.left_over is None
