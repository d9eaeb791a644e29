"""Lets a trainer take its batches from a stream by a budget."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer

from fastcollate.loader.loader import Loader
from fastcollate.protocols import CollateFn, Row
from fastcollate.sources.fields import snapshot

# So many rows stand for a stream, to try the model on and to find a batch's mean size.
_FIRST_ROWS = 512


class Previewed:
    """A stream with its first rows at hand. Its next pass goes on from those, so none is lost."""

    def __init__(self, data: Iterable[Row]) -> None:
        self.data = data
        self._rest: Iterator[Row] | None = iter(data)
        self.first = [snapshot(row) for row in islice(self._rest, _FIRST_ROWS)]
        # What `split_dataset_by_node` leaves, by which a `Loader` knows a rank's own stream.
        self._distributed = getattr(data, "_distributed", None)
        self._epoch = getattr(data, "epoch", 0)

    @classmethod
    def of(cls, trainer: Trainer) -> Previewed:
        known: Previewed | None = getattr(trainer, "_previewed", None)
        if known is None or known.data is not trainer.train_dataset:
            known = trainer._previewed = cls(trainer.train_dataset)
        return known

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)
            self._rest = self._rest if epoch == self._epoch else None

    def __iter__(self) -> Iterator[Row]:
        rest, self._rest = self._rest, None
        return iter(self.data) if rest is None else chain(self.first, rest)


class Planning:
    """In place of a collator: it has that one's needs, and leaves the rows as they are."""

    def __init__(self, collator: CollateFn) -> None:
        self.__wrapped__ = collator

    def __call__(self, rows: list[Row]) -> list[Row]:
        return rows


class PlannedStream(IterableDataset):  # type: ignore[misc]
    """Each item is the rows of one batch."""

    def __init__(self, plan: Loader) -> None:
        self._plan = plan

    def set_epoch(self, epoch: int) -> None:
        self._plan.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._plan)
