"""Fetches, collates and delivers the batches that the sampler plans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any

from fastcollate.arrow.rows import name_dataset_row
from fastcollate.collators.objective import RandomCollator
from fastcollate.loader.progress import Position, Step
from fastcollate.loader.sampler import BatchSampler
from fastcollate.loader.settings import Settings, flag, limits, place, whole
from fastcollate.loader.sources import Source
from fastcollate.loader.streaming import StreamSampler
from fastcollate.loader.streams import is_stream
from fastcollate.loader.widths import check_batch
from fastcollate.masking.seeds import Turn, current_turn

if TYPE_CHECKING:
    from fastcollate.loader.device import Mover

Collate = Callable[..., Any]


class Loader:
    """Batches of a dataset, by count, by a budget of tokens or in packs, for one rank of many.

    It needs neither worker processes nor torch. Each complete pass is an epoch. All ranks take
    the same number of steps, and together they see every row once.

    Args:
        data: A `datasets.Dataset`, an Arrow table, a result of `cached` or a sequence of rows;
            or a stream, which is an `IterableDataset` or any other iterable of rows.
        collator: Makes a batch of a list of rows.
        batch_size: The rows in a batch. With `max_tokens`, the most rows; with `pack`, the packs.
        max_tokens: Groups rows of similar length, so that rows × padded width stays within it.
        pack: Groups rows into packs of this capacity, for a collator that flattens them.
        shuffle: Gives each epoch other batches, in another order.
        seed: With the epoch, decides the order and the masks. All ranks must have the same.
        rank: This process's number. Defaults to torch.distributed's, or 0.
        world_size: The number of ranks. Defaults to torch.distributed's, or 1.
        drop_last: Drops the rows that don't fill a step on every rank, where otherwise some
            batches are smaller.
        device: A torch device for the batches. On CUDA the next is copied during the current step.
        window: How many rows of a stream are shuffled, sorted or packed together. Defaults to
            10,000.
        sharded: For a stream on several ranks: whether each rank's `data` has only its own rows.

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
        data: Any,
        collator: Collate,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        pack: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        device: Any = None,
        window: int | None = None,
        sharded: bool | None = None,
    ) -> None:
        if not callable(collator) or (isinstance(collator, type) and is_dataclass(collator)):
            raise ValueError(
                f"collator is {collator!r}; pass a function or an object that makes a batch of "
                "rows, such as DataCollatorWithPadding(tokenizer)"
            )
        rank, world_size = place(rank, world_size)
        self._settings = Settings(
            *limits(batch_size, max_tokens, pack),
            flag("shuffle", shuffle),
            whole("seed", seed, 0, bits=64),
            world_size,
            flag("drop_last", drop_last),
        )
        self._collator = collator
        self._mover = None if device is None else _mover(device, collator)
        self._sampler: BatchSampler | StreamSampler
        if is_stream(data):
            self._sampler = StreamSampler(data, collator, self._settings, rank, window, sharded)
            return
        source = Source(data, getattr(collator, "columns", None))
        if window is not None or sharded not in (None, False):
            raise ValueError(
                f"window and sharded are for streams, but a {type(data).__name__} has numbered "
                "rows; leave them out, or pass iter(data)"
            )
        self._sampler = BatchSampler(source, collator, self._settings, rank)

    def __len__(self) -> int:
        """The steps in a whole epoch, the same on every rank and in every epoch. Not of streams."""
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._pass(self._collator, self._mover)

    @property
    def epoch(self) -> int:
        """The epoch under way or, after a complete pass, the next.

        >>> loader = Loader([[7], [8]], list, batch_size=1)
        >>> loader.epoch, list(loader), loader.epoch
        (0, [[[7]], [[8]]], 1)
        """
        return self._sampler._position.epoch

    @property
    def batch_sampler(self) -> BatchSampler:
        """The same batches as lists of row numbers, for torch's `DataLoader(batch_sampler=...)`.

        It shares the loader's position, and has `set_epoch`, `state_dict` and `load_state_dict`.

        >>> list(Loader([[7], [8], [9]], list, batch_size=2).batch_sampler)
        [[0, 1], [2]]
        """
        if isinstance(self._sampler, StreamSampler):
            raise ValueError("a stream has no row numbers to sample; iterate over the Loader")
        return self._sampler

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch's. An epoch that was resumed stays resumed.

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

    def to_tf_dataset(self) -> Any:
        """A `tf.data.Dataset` of these batches as dicts. Each pass over it is a pass of the loader.

        >>> loader = Loader([{"input_ids": [7]}], DataCollatorWithPadding(tokenizer), batch_size=1)
        >>> loader.to_tf_dataset().element_spec["input_ids"].shape  # doctest: +SKIP
        TensorShape([None, None])
        """
        import tensorflow as tf

        from fastcollate.loader.tensorflow import dataset_of

        if (first := self._sampler._first()) is None:
            raise ValueError("the loader has no batch to take a signature from; give it more rows")
        collate = self._collator
        # Not a subclass, whose work may all be in `torch_call`.
        maker = getattr(collate, "__module__", "")
        if maker.startswith("fastcollate.") and getattr(collate, "return_tensors", "pt") == "pt":
            collate = functools.partial(collate, return_tensors="tf")
        sampler = self._sampler
        before = sampler._collator_state()
        sample = self._collate(collate, first)
        if before is not None:
            sampler._collator.load_state_dict(before)
        dataset = dataset_of(
            lambda: self._pass(collate, None), sample, self._collator, self._settings
        )
        # A resumed pass is shorter than the others.
        if sampler._position.start or isinstance(sampler, StreamSampler):
            return dataset
        return dataset.apply(tf.data.experimental.assert_cardinality(len(self)))

    def _pass(self, collate: Collate, mover: Mover | None) -> Iterator[Any]:
        sampler = self._sampler
        position = sampler._begin()
        # Our collators take the epoch from the `Turn`, and may be in use elsewhere too.
        own_hook = getattr(type(self._collator), "set_epoch", None) is not RandomCollator.set_epoch
        if position.start == 0 and own_hook:
            sampler._announce(position.epoch)
        steps = sampler._remaining(position)
        made: Iterator[tuple[Step, Any]] = ((step, self._collate(collate, step)) for step in steps)
        if mover is not None:
            made = self._moved(made, mover, position)
        for step, batch in made:
            sampler._advance(position, step)
            yield batch
        sampler._finish(position)

    def _collate(self, collate: Collate, step: Step) -> Any:
        rows = self._sampler._take(step)
        token = current_turn.set(Turn(self._settings.seed, step.epoch, step.batch))
        try:
            batch = collate(rows)
        except ValueError as error:
            name_dataset_row(error, step.rows)
            raise
        finally:
            current_turn.reset(token)
        if self._settings.max_tokens is not None or self._settings.pack is not None:
            check_batch(batch, self._collator, self._settings)
        return batch

    def _moved(
        self, made: Iterator[tuple[Step, Any]], mover: Mover, position: Position
    ) -> Iterator[tuple[Step, Any]]:
        """Where copies overlap, starts the next batch's before it hands one over."""
        started = ((step, mover.start(batch)) for step, batch in made)
        current = next(started, None)
        while current is not None:
            following, failure = None, None
            if mover.overlaps:
                position.collator = self._sampler._collator_state()
                try:
                    following = next(started, None)
                except Exception as error:  # It belongs to the next step.
                    failure = error
            yield current[0], mover.finish(*current[1])
            if failure is not None:
                raise failure
            current = following if mover.overlaps else next(started, None)


def _mover(device: Any, collator: Any) -> Mover:
    framework = getattr(collator, "return_tensors", "pt")
    if framework in ("np", "tf", "jax"):
        raise ValueError(
            f"device moves torch tensors, but the collator has return_tensors={framework!r}; "
            "pass 'pt', or leave device out"
        )
    from fastcollate.loader.device import Mover

    return Mover(device)
