"""Reads the first rows of a trainer's stream without taking them away from training."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any, cast

from torch.utils.data import IterableDataset, get_worker_info

from fastcollate.base.protocols import Row
from fastcollate.collators.inputs.row_fields import snapshot
from fastcollate.data.sources.kinds import is_iterable_dataset, is_stream

if TYPE_CHECKING:
    from transformers import Trainer

# This many rows represent a stream, to try the model on and to find a batch's mean size.
_FIRST_ROWS = 512


class Previewed(IterableDataset):  # type: ignore[misc]
    """Wraps a stream that may give each row only once. Its next pass begins with the rows read."""

    def __init__(self, data: Iterable[Row]) -> None:
        self.data, self._epoch = data, getattr(data, "epoch", 0)
        # The rows that were read ahead of training, and the iterator that gave them.
        self._held: list[Row] = []
        self._rest: Iterator[Row] | None = None
        self._is_previewing = False
        # `split_dataset_by_node` sets this, and a `Loader` reads it to tell that a stream is
        # sharded.
        self._distributed = getattr(data, "_distributed", None)

    @classmethod
    def of(cls, trainer: Trainer) -> Previewed:
        data, known = trainer.train_dataset, getattr(trainer, "_previewed", None)
        if not isinstance(known, cls) or known.data is not data:
            known = trainer._previewed = data if isinstance(data, cls) else cls(data)
        return known

    @cached_property
    def first(self) -> list[Row]:
        return list(islice(self._preview(), _FIRST_ROWS))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)
            if epoch != self._epoch:
                self._epoch, self._held, self._rest = epoch, [], None

    def __iter__(self) -> Iterator[Row]:
        # Each worker must begin its own pass, since that is when a stream picks its shard.
        if (worker := get_worker_info()) and worker.num_workers > 1:
            return iter(self.data)
        if self._is_previewing:
            return self._preview()
        held, rest, self._held, self._rest = self._held, self._rest, [], None
        return iter(self.data) if rest is None else chain(held, rest)

    def __len__(self) -> int:
        return len(cast(Sized, self.data))

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        # `state_dict` is hidden, since the wrapped stream's state is ahead of the buffered rows.
        if name.startswith("_") or name in ("data", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.data, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stream that can be sent to another process starts afresh there."""
        return Previewed, (self.data,)

    def _preview(self) -> Iterator[Row]:
        if self._rest is None:
            self._rest = iter(self.data)
        held, rest = self._held, self._rest
        for at in count():
            if at == len(held):
                held += map(snapshot, islice(rest, 1))
            if at == len(held):
                return
            yield snapshot(held[at])


@contextmanager
def previewing(trainer: Trainer) -> Iterator[None]:
    """Rows that are read from the trainer's stream in this block still reach training.

    For that, `train_dataset` may stay wrapped afterwards. A `datasets` stream is not wrapped, since
    it always restarts.
    """
    if not is_stream(data := trainer.train_dataset) or is_iterable_dataset(data, "datasets"):
        yield
        return
    stream = trainer.train_dataset = Previewed.of(trainer)
    stream._is_previewing = True
    try:
        yield
    finally:
        stream._is_previewing = False
        # A trainer with a budget reads through `Previewed.of` in any case.
        has_budget = getattr(getattr(trainer, "_fastcollate", None), "budget", None)
        trainer.train_dataset = stream if stream._held and not has_budget else stream.data
