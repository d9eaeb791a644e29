"""The public `Loader`. A sampler plans its batches, and a `Delivery` makes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from fastcollate.base.arguments import bounded, flag
from fastcollate.base.protocols import CollateFn, Row
from fastcollate.base.state_versions import check_version
from fastcollate.data.loader.delivery import Delivery
from fastcollate.data.loader.old_plans import OldPlan
from fastcollate.data.loader.position import Position
from fastcollate.data.loader.row_sampler import RowSampler
from fastcollate.data.loader.settings import Settings, StepsAtWorldSize, limits, rank_and_world_size
from fastcollate.data.loader.sizes import Sizer
from fastcollate.data.loader.stream_sampler import StreamSampler
from fastcollate.data.sources.kinds import Data, is_stream

if TYPE_CHECKING:
    import tensorflow as tf
    import torch

    from fastcollate.data.loader.device import Mover

_PICKLE_VERSION = 1


class Loader:
    """Batches of a dataset, by count, by a budget of tokens or in packs, for one rank of many.

    The loader needs neither worker processes nor torch. Each complete pass is an epoch. All ranks
    take the same number of steps, and together they see every row once.

    Args:
        data: A `datasets.Dataset`, an Arrow table, `TokenRows`, a result of `mix` or `cached`, or a
            sequence of rows; or a stream, which is any other iterable of rows.
        collator: Makes a batch of a list of rows.
        batch_size: The rows in a batch. With `max_tokens`, the most rows; with `pack`, the packs.
        max_tokens: Groups rows of similar length, so that rows × padded width stays within it for
            every sequence of a row: its ids, groups, choices and labels.
        pack: Groups rows into packs of this capacity, for a collator that joins them.
        shuffle: Gives each epoch a new order and, except with `pack`, regroups the rows.
        seed: With the epoch, decides the order and the masks. It must be equal on all ranks.
        rank: This process's number. Defaults to torch.distributed's, or 0.
        world_size: The number of ranks. Defaults to torch.distributed's, or 1.
        drop_last: Drops the rows that don't fill a step on every rank. Without it, some
            batches are smaller.
        device: A torch device for the batches. On CUDA the next is copied during the current step.
        window: How many rows of a stream are shuffled, sorted or packed together. Defaults to
            10,000.
        sharded: For a stream on several ranks: whether each rank's `data` has only its own rows.
        balance: Lets batches whose attention costs about the same share a step, so that no rank
            waits for another. It needs `max_tokens` or `pack`.
        repack: Regroups the rows into the same number of packs each epoch. It needs `shuffle`.

    Example:
        >>> rows = [{"input_ids": [7] * length} for length in (2, 8, 3, 7, 2, 4)]
        >>> collator = DataCollatorWithPadding(tokenizer, return_tensors="np")
        >>> [batch.input_ids.shape for batch in Loader(rows, collator, max_tokens=16)]
        [(2, 8), (4, 4)]
        >>> stream = (row for row in rows)
        >>> [len(pack) for pack in Loader(stream, list, pack=13, window=1000)]
        [3, 3]
    """

    def __init__(
        self,
        data: Data,
        collator: CollateFn,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        pack: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        device: str | int | torch.device | None = None,
        window: int | None = None,
        sharded: bool | None = None,
        balance: bool = False,
        repack: bool = False,
    ) -> None:
        check_collator(collator)
        rank, world_size = rank_and_world_size(rank, world_size)
        settings = Settings(
            *limits(batch_size, max_tokens, pack),
            flag("shuffle", shuffle),
            bounded("seed", seed, 0, bits=64),
            world_size,
            flag("drop_last", drop_last),
            flag("balance", balance),
            flag("repack", repack),
        )
        self._mover = None if device is None else _mover(device, collator)
        self._sampler = _sampler(data, collator, settings, rank, window, sharded)

    def __len__(self) -> int:
        """The steps in the whole epoch, the same on every rank. A stream has no such number."""
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return Delivery(self._sampler).batches(self._sampler.collator, self._mover)

    @property
    def epoch(self) -> int:
        """The epoch under way or, after a complete pass, the next.

        >>> loader = Loader([[7], [8]], list, batch_size=1)
        >>> loader.epoch, list(loader), loader.epoch
        (0, [[[7]], [[8]]], 1)
        """
        return self._sampler.position.epoch

    @cached_property
    def batch_sampler(self) -> BatchSampler:
        """The same batches as lists of indices, for torch's `DataLoader(batch_sampler=...)`.

        It shares the loader's position, and has `set_epoch`, `state_dict` and `load_state_dict`.

        >>> list(Loader([[7], [8], [9]], list, batch_size=2).batch_sampler)
        [[0, 1], [2]]
        """
        if isinstance(self._sampler, StreamSampler):
            raise ValueError("a stream has no row numbers to sample; iterate over the Loader")
        return BatchSampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass. Naming the epoch being resumed keeps its position.

        >>> loader = Loader(range(6), list, batch_size=3, shuffle=True)
        >>> first = list(loader)
        >>> loader.set_epoch(0)
        >>> list(loader) == first
        True
        """
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as a few values that JSON can hold.

        >>> loader = Loader(range(6), list, batch_size=2)
        >>> next(iter(loader)), loader.state_dict()["step"]
        ([0, 1], 1)
        """
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass continue from `state`, which any rank may have saved.

        With another number of ranks, the rest of the epoch is divided among them again.

        Raises:
            ValueError: The state is damaged, or is for other data or settings.

        Example:
            >>> loader, resumed = (Loader(range(6), list, batch_size=2) for _ in range(2))
            >>> _ = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [[2, 3], [4, 5]]
        """
        self._sampler.load_state_dict(state)

    def to_tf_dataset(self) -> tf.data.Dataset:
        """A `tf.data.Dataset` of these batches as dicts. Each pass over it is a pass of the loader.

        >>> loader = Loader([{"input_ids": [7]}], DataCollatorWithPadding(tokenizer), batch_size=1)
        >>> loader.to_tf_dataset().element_spec["input_ids"].shape
        TensorShape([None, None])
        """
        from fastcollate.data.loader.tf_dataset import dataset_of

        return dataset_of(Delivery(self._sampler))

    def __copy__(self) -> Loader:
        """A shallow copy shares the position."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """The arguments and the position as plain values. The plan is made again from them."""
        own = {"_sampler": _pickled(self._sampler), "_mover": self._mover and self._mover.device}
        return {name: value for name, value in vars(self).items() if name != "batch_sampler"} | own

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        saved, device = attributes["_sampler"], attributes["_mover"]
        vars(self).update(attributes)
        vars(self).pop("_delivery", None)
        # In an older pickle, `former_names` has made a `BatchSampler` of the sampler.
        is_older = isinstance(saved, BatchSampler)
        self._sampler = saved._loader._sampler if is_older else _unpickled(saved)
        self._mover = None if device is None else _mover(device, self._sampler.collator)


class BatchSampler:
    """A loader's batches as lists of indices. Its methods act on the loader's position."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader._sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self._loader._sampler)

    def set_epoch(self, epoch: int) -> None:
        self._loader._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader._sampler.load_state_dict(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._loader, "batch_sampler")


def _pickled(sampler: RowSampler | StreamSampler) -> dict[str, Any]:
    position = sampler.position
    if position.reader is not None:
        raise TypeError(
            "a Loader in the middle of a stream can't be pickled; save its state_dict() instead"
        )
    arguments = {"data": sampler.data, "collator": sampler.collator, "rank": sampler.rank}
    if isinstance(sampler, StreamSampler):
        arguments |= {"window": sampler.window, "sharded": sampler.sharded}
    return {
        "version": _PICKLE_VERSION,
        "arguments": arguments,
        "settings": asdict(sampler.settings),
        "position": (position.epoch, position.start, position.step, position.loaded),
        "earlier": [tuple(one) for one in position.earlier],
        "old_plan": tuple(position.old_plan),
    }


def _unpickled(saved: dict[str, Any]) -> RowSampler | StreamSampler:
    check_version(saved, "a pickled Loader", _PICKLE_VERSION)
    sampler = _sampler(settings=Settings(**saved["settings"]), **saved["arguments"])
    position = Position(*saved["position"])
    position.earlier = tuple(StepsAtWorldSize(*one) for one in saved["earlier"])
    position.old_plan = OldPlan(*saved["old_plan"])
    sampler.reset(position)
    return sampler


def check_collator(collator: CollateFn) -> None:
    if not callable(collator) or (isinstance(collator, type) and is_dataclass(collator)):
        raise ValueError(
            f"collator is {collator!r}; pass a function or an object that makes a batch of "
            "rows, such as DataCollatorWithPadding(tokenizer)"
        )


def _sampler(
    data: Data,
    collator: CollateFn,
    settings: Settings,
    rank: int,
    window: int | None = None,
    sharded: bool | None = None,
) -> RowSampler | StreamSampler:
    sizer = Sizer.of(collator, settings)
    if is_stream(data):
        return StreamSampler(cast(Iterable[Row], data), collator, sizer, rank, window, sharded)
    if window is not None or sharded not in (None, False):
        raise ValueError(
            f"window and sharded are for streams, but a {type(data).__name__} has numbered "
            "rows; leave them out, or pass iter(data)"
        )
    return RowSampler(data, collator, sizer, rank)


def _mover(device: str | int | torch.device, collator: CollateFn) -> Mover:
    framework = getattr(collator, "return_tensors", "pt")
    if framework in ("np", "tf", "jax"):
        raise ValueError(
            f"device moves torch tensors, but the collator has return_tensors={framework!r}; "
            "pass 'pt', or leave device out"
        )
    from fastcollate.data.loader.device import Mover

    return Mover(device)
