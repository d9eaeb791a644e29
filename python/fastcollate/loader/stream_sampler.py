"""One rank's batches of a stream, and how far through them it is."""

from __future__ import annotations

import copy
import dataclasses
import warnings
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from fastcollate.loader import dealing
from fastcollate.loader import state as stored
from fastcollate.loader.dealing import Hand, LeftOver
from fastcollate.loader.progress import Position, Progress, Step
from fastcollate.loader.settings import Settings
from fastcollate.loader.windows import Stream, Window, copy_of
from fastcollate.options import bounded, flag
from fastcollate.ranks import joined

WINDOW_ROWS = 10_000
# Rows that are neither sorted nor shuffled need not be held for long, and may be large.
_PLAIN_WINDOW_STEPS = 8


@dataclasses.dataclass
class Place:
    """What a stream adds to a `Position`."""

    # The state that a pass begins at, and the last hand given out since.
    loaded: Mapping[str, Any] | None = None
    last: Hand | None = None
    # The pass under way, and those of its steps that are not yet handed out.
    steps: Iterator[Step] | None = None
    ahead: deque[Step] = dataclasses.field(default_factory=deque)
    left_over: LeftOver | None = None


class StreamSampler(Progress):
    """To `Loader`, the same as a `BatchSampler`."""

    def __init__(
        self, data: Any, collator: Any, settings: Settings, rank: int, window: Any, sharded: Any
    ) -> None:
        super().__init__(collator)
        self._settings, self._rank = settings, rank
        self._is_sharded = _is_sharded(data, sharded, settings.world_size)
        # The ranks that share this stream.
        self._sharing = (
            dataclasses.replace(settings, world_size=1) if self._is_sharded else settings
        )
        size = (
            _default_window(self._sharing) if window is None else bounded("window", window, 1, 31)
        )
        self._stream = Stream(data, collator, settings, size)

    def __len__(self) -> int:
        raise TypeError("a Loader over a stream has no len(); count its steps as you take them")

    def set_epoch(self, epoch: int) -> None:
        epoch, position = bounded("epoch", epoch, 0, bits=62), self._position
        is_begun = position.start or (position.place and self._stream.keeps_place)
        if epoch == position.epoch and is_begun:
            self._begin()
            return
        self._announce(epoch)
        self._position = Position(epoch)

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        place = position.place or Place()
        if place.last is None and place.loaded is not None:
            return copy.deepcopy(dict(place.loaded))
        collator = self._collator_state() if position.collator is None else position.collator
        data, order, stream = {"sample": None, "lengths": None}, 0, None
        if place.last is not None:
            _, window, used = place.last
            data, order = window.identity, _order(window, used)
            stream = {"window": window.number, "used": used, "source": copy.deepcopy(window.start)}
        state = stored.write(
            position.epoch, position.step, self._described(), data, order, collator
        )
        return state | {"stream": stream}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, step = stored.position(state, self._described())
        stored.check_stream(state)
        self._load_collator(state, epoch)
        self._position = Position(epoch, step, step, place=Place(copy.deepcopy(state)))

    def _begin(self) -> Position:
        """A new position, so that an older pass can no longer move the loader."""
        old = self._position
        if old.place is not None and self._stream.keeps_place:
            self._position = dataclasses.replace(old, start=old.step, collator=None)
        else:
            place = Place(old.place and old.place.loaded)
            self._position = Position(old.epoch, old.start, old.start, place=place)
        return self._position

    def _remaining(self, position: Position) -> Iterator[Step]:
        place = position.place
        if place.steps is None:
            place.steps = self._steps(position.epoch, position.start, place)
        yield from list(place.ahead)
        # Not `yield from`, which would close the steps along with a pass that is left.
        for step in place.steps:
            place.ahead.append(step)
            yield step
        if place.left_over is None:
            raise ValueError(
                "reading the stream failed earlier, and the rows that were held are gone; make a "
                "new Loader, and load this one's state_dict() into it"
            )

    def _steps(self, epoch: int, start: int, place: Place) -> Iterator[Step]:
        state = place.loaded
        if state is None or state["stream"] is None:
            windows, used = self._stream.windows(epoch, 0, None), 0
        else:
            windows, used = self._resumed(state), state["stream"]["used"]
        rounds = dealing.deal(windows, used, self._sharing, 0 if self._is_sharded else self._rank)
        hands = (dealing.agreed if self._is_sharded else dealing.alike)(rounds)
        for number, hand in zip(count(start), _noting_left_over(hands, place)):
            rows = np.array([row for row, _ in hand.rows], np.int64)
            yield Step(epoch, number, number * self._settings.world_size + self._rank, rows, hand)

    def _resumed(self, state: Mapping[str, Any]) -> Iterator[Window]:
        """The windows from the state's on, if that one has the rows that it had."""
        epoch, saved = state["epoch"], state["stream"]
        windows = self._stream.windows(epoch, saved["window"], saved["source"])
        window = next(windows, None)
        if not _matches(window, state) and saved["source"] is not None and self._stream.is_copied:
            warnings.warn(
                "the dataset's own state does not bring back the same rows, as after shuffle(), "
                f"whose buffer it omits; skipping {saved['window'] * self._stream.size:,} rows "
                "from the start instead. To resume at once, shuffle with the Loader only",
                stacklevel=2,
            )
            windows = self._stream.windows(epoch, saved["window"], None)
            window = next(windows, None)
        if window is None or not _matches(window, state):
            raise ValueError(
                f"the stream's rows from {saved['window'] * self._stream.size} on are not those "
                "that the state was saved at, or the state is damaged; if the stream's own state "
                "is inexact, set state['stream']['source'] = None, and if your rows are meant to "
                "vary, state['data'] = None"
            )
        while window is not None:
            yield window
            window = next(windows, None)

    def _first(self) -> Step | None:
        return next(self._remaining(self._begin()), None)

    def _take(self, step: Step) -> Any:
        return [copy_of(row) for _, row in step.hand.rows]

    def _advance(self, position: Position, step: Step) -> None:
        position.step, position.place.last = step.number + 1, step.hand
        position.place.ahead.popleft()

    def _finish(self, position: Position) -> None:
        super()._finish(position)
        rows, is_exact = position.place.left_over
        if rows and self._settings.world_size > 1:
            warnings.warn(
                f"epoch {position.epoch} ended on all ranks after {position.step} steps, and left "
                f"{'' if is_exact else 'more than '}{rows:,} of the rows over, since not every "
                "rank had another batch",
                stacklevel=3,
            )

    def _described(self) -> dict[str, Any]:
        stream = {"window": self._stream.size, "shard": self._rank if self._is_sharded else None}
        return {"rows": None, **dataclasses.asdict(self._settings), **stream}


def _noting_left_over(hands: Generator[Hand, None, LeftOver], place: Place) -> Iterator[Hand]:
    place.left_over = yield from hands


def _order(window: Window, used: int) -> int:
    return zlib.crc32(b"%d,%d" % (window.number, used), window.units.checksum)


def _matches(window: Window | None, state: Mapping[str, Any]) -> bool:
    if window is None or state["data"] is None:
        return window is not None
    try:
        stored.check_data(state, window.identity)
        stored.check_order(state, _order(window, state["stream"]["used"]))
    except ValueError:
        return False
    return True


def _default_window(settings: Settings) -> int:
    if settings.shuffle or settings.max_tokens is not None or settings.pack is not None:
        return WINDOW_ROWS
    return min(WINDOW_ROWS, _PLAIN_WINDOW_STEPS * (settings.batch_size or 1) * settings.world_size)


def _is_sharded(data: Any, sharded: Any, world_size: int) -> bool:
    """Never a guess: a wrong one would lose most rows, or repeat all, and say nothing."""
    sharded = None if sharded is None else flag("sharded", sharded)
    if world_size == 1:
        return False
    # What `split_dataset_by_node` leaves on a dataset.
    if getattr(data, "_distributed", None) is not None:
        if sharded is False:
            raise ValueError("sharded is False, but the data is split by node; leave sharded out")
    elif sharded is None:
        raise ValueError(
            f"there are {world_size} ranks; pass sharded=True if each has a stream of its own "
            "rows, or sharded=False if all read the same stream and the Loader is to deal it"
        )
    elif not sharded:
        return False
    distributed = joined()
    if not (distributed and distributed.get_world_size() == world_size):
        raise ValueError(
            f"ranks with a stream each stop together through torch.distributed, which has no "
            f"group of {world_size}; call init_process_group first, or give all ranks the whole "
            "stream and pass sharded=False"
        )
    return True
