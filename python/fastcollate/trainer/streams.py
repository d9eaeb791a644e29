"""Lets a trainer take its batches from a stream by a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

from torch.utils.data import IterableDataset

from fastcollate.loader.loader import Loader
from fastcollate.loader.settings import Stint, taken
from fastcollate.loader.stream_sampler import StreamSampler
from fastcollate.protocols import CollateFn, Row
from fastcollate.trainer.entry import Entry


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
        self._undercounted_steps = 0

    def resume(self, entry: Entry, now: Mapping[str, Any], batches: int) -> tuple[Stint, ...]:
        """Gives the stints of other ranks among the `batches` that the trainer will skip."""
        saved = entry.batching or now
        is_free = saved["world_size"] != now["world_size"] and not now["sharded"]
        entry.check_same({**now, **{name: saved[name] for name in Stint._fields[: 2 * is_free]}})
        self._earlier = entry.place.position.earlier if entry.place else ()
        self._undercounted_steps = entry.undercounted_steps(batches)
        if is_free:
            self._earlier += (entry.ranks(batches - taken(self._earlier)[0]),)
        return self._earlier

    def set_epoch(self, epoch: int) -> None:
        self._earlier = () if epoch else self._earlier
        self.plan.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        loaders = [*map(self._plan_for, self._earlier), self.plan]
        for loader in loaders:
            assert isinstance(loader._sampler, StreamSampler)
            loader._sampler.undercounted_steps = self._undercounted_steps
        for stint, (loader, following) in zip(self._earlier, pairwise(loaders), strict=True):
            yield from islice(loader, stint.steps)
            following.load_state_dict(loader.state_dict())
        yield from self.plan
