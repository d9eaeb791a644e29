"""Lets a trainer take its batches from a stream by a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer

from fastcollate.loader.loader import Loader
from fastcollate.loader.settings import Stint, taken
from fastcollate.protocols import CollateFn, Row
from fastcollate.sources.fields import snapshot
from fastcollate.trainer.entry import Entry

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

    def __init__(self, plan_for: Callable[[Stint | None], Loader]) -> None:
        """`plan_for` makes this rank's loader or, given a stint, that of its first rank."""
        self._plan_for, self.plan = plan_for, plan_for(None)
        self._earlier: tuple[Stint, ...] = ()

    def resume(self, entry: Entry, now: Mapping[str, Any], batches: int) -> tuple[Stint, ...]:
        """Gives the stints of other ranks among the `batches` that the trainer will skip."""
        saved = entry.batching or now
        is_free = saved["world_size"] != now["world_size"] and not now["sharded"]
        entry.check_same({**now, **{name: saved[name] for name in Stint._fields[: 2 * is_free]}})
        self._earlier = entry.place.position.earlier if entry.place else ()
        if is_free:
            self._earlier += (entry.ranks(batches - taken(self._earlier)[0]),)
        return self._earlier

    def set_epoch(self, epoch: int) -> None:
        self._earlier = () if epoch else self._earlier
        self.plan.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        loaders = [*map(self._plan_for, self._earlier), self.plan]
        for stint, (loader, following) in zip(self._earlier, pairwise(loaders), strict=True):
            yield from islice(loader, stint.steps)
            following.load_state_dict(loader.state_dict())
        yield from self.plan
