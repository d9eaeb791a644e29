"""The collator wrappers for a trainer's DataLoaders, and the columns that the trainer must keep.

The wrappers seed each batch's random masking. `keeping` stops the trainer from removing columns
that the collator reads, and `warn_of_unread` warns of removed columns that matter.
"""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from fastcollate.base import private_api
from fastcollate.base.errors import warn
from fastcollate.base.protocols import CollateFn, Columns, Row
from fastcollate.collators.shared.draws import BatchSeed, Draws
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.collators.shared.objective import RandomCollator
from fastcollate.collators.shared.reporter import PROMPT_MASKS, prompt_notice
from fastcollate.collators.shared.shared_memory import shared_bytes
from fastcollate.model.leaks.remedies import Remedy

if TYPE_CHECKING:
    from transformers import Trainer


# Shared with workers: the number of passes begun, the epoch, and the pass's first batch.
_PASS = struct.Struct("3q")


class _EvaluationSeed(BatchSeed):
    def draw(self, seed: int | None, per_example: bool) -> Draws:
        return super().draw(seed or 0, per_example=True)


class Collating:
    """Wraps a collator for evaluation. A row's random masking depends only on its tokens.

    So the masking is the same whatever the batch, rank or epoch.
    """

    # Raises if a batch can't be used, given the batch and the count of its rows.
    _check_batch: Callable[[Columns, int], None] | None = None

    def __init__(self, collator: CollateFn, hidden: list[str], remedy: Remedy) -> None:
        """`hidden` names the columns that are kept for the collator, and not given to the model."""
        self.collator: Any = collator
        self._hidden, self._remedy = hidden, remedy

    def __getattr__(self, name: str) -> Any:
        """Forwards to the collator, which a trainer subclass may look at as it makes a loader."""
        if name == "collator" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.collator, name)

    def __call__(self, rows: list[Row]) -> Columns:
        return self._collate(rows, _EvaluationSeed(seed=0, epoch=0, batch=0))

    def _collate(self, rows: list[Row], batch_seed: BatchSeed, is_used: bool = True) -> Columns:
        batch: Columns = batch_seed.collate(self.collator, rows)
        for name in self._hidden:
            batch.pop(name, None)
        if self._check_batch is not None and is_used:
            self._check_batch(batch, len(rows))
        return self._remedy.finish(batch)


class Training(Collating):
    """Wraps a collator for training, and seeds its masking by the epoch and the batch's index.

    So resuming needs no saved count of random draws.
    """

    def __init__(
        self,
        collator: CollateFn,
        hidden: list[str],
        remedy: Remedy,
        *,
        seed: int,
        rank: int,
        ranks: int,
    ) -> None:
        super().__init__(collator, hidden, remedy)
        self._seed, self._rank, self._ranks = seed, rank, ranks
        # Persistent workers must see a new pass begin.
        self._shared = shared_bytes(_PASS.size)
        self._pass = self._made = 0
        # To resume a stream, the trainer collates this many batches again, and then skips them.
        self.replayed = 0
        # A stateful collator's `state_dict()`, by the number of batches made in the epoch so far.
        # accelerate prefetches, so the latest state is not the one for a checkpoint.
        self._states: dict[int, object] = {}

    def begin(self, epoch: int, first: int, state: object) -> None:
        """Starts a pass at batch `first`, and loads any `state` into the collator."""
        if state is not None:
            self.collator.load_state_dict(copy.deepcopy(state))
        self._states = {first: self._own_state()}
        if hasattr(self.collator, "set_epoch"):
            self.collator.set_epoch(epoch)
        if state is not None and first:
            self.collator.load_state_dict(copy.deepcopy(state))
        _PASS.pack_into(self._shared, 0, _PASS.unpack_from(self._shared)[0] + 1, epoch, first)

    def __call__(self, rows: list[Row]) -> Columns:
        passes, epoch, first = _PASS.unpack_from(self._shared)
        if passes != self._pass:
            self._pass, self._made = passes, 0
        # Workers take batches in turn.
        worker = get_worker_info()
        number = first + (worker.id + self._made * worker.num_workers if worker else self._made)
        seed = BatchSeed(self._seed, epoch, number * self._ranks + self._rank)
        batch = self._collate(rows, seed, is_used=epoch > 0 or number >= self.replayed)
        self._made += 1
        if passes and worker is None and (state := self._own_state()) is not None:
            self._states[number + 1] = state
        return batch

    def state_after(self, batches: int) -> object:
        """The collator's state after it had made this many batches. Earlier states are dropped."""
        self._states = {made: kept for made, kept in self._states.items() if made >= batches}
        return self._states[batches] if batches in self._states else self._own_state()

    def _own_state(self) -> object:
        method = getattr(type(self.collator), "state_dict", RandomCollator.state_dict)
        if method is RandomCollator.state_dict:
            return None
        return copy.deepcopy(self.collator.state_dict())


def _read_by(collator: CollateFn) -> list[str]:
    spec = spec_of(collator)
    return list(dict.fromkeys([*spec.reads, *["seq_lengths"] * spec.reads_packs]))


@contextmanager
def keeping(trainer: Trainer, collator: CollateFn) -> Iterator[list[str]]:
    """Within the block, the trainer also keeps the columns that the collator reads.

    Yields the added columns, which the model does not take.
    """
    if not trainer.args.remove_unused_columns:
        yield []
        return
    taken = private_api.signature_columns(trainer)
    added = [name for name in _read_by(collator) if name not in taken]
    private_api.SIGNATURE_COLUMNS.set(trainer, [*taken, *added])
    try:
        yield added
    finally:
        private_api.SIGNATURE_COLUMNS.set(trainer, taken)


def warn_of_unread(trainer: Trainer, collator: CollateFn) -> None:
    """Warns if the rows have `seq_lengths` or a prompt mask that the collator does not read.

    A collator would object to these columns itself, but the trainer removes them first.
    """
    if not trainer.args.remove_unused_columns:
        return
    data = trainer.train_dataset
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        names = list(data[0])
    else:
        names = getattr(data, "column_names", None) or []
    unread = set(names) - set(_read_by(collator))
    if "seq_lengths" in unread:
        warn(
            "the rows are packs, but this collator does not read 'seq_lengths', so their documents "
            "will see each other. Use a collator for language modelling or token classification, "
            "or train on the rows as they were before packing"
        )
    rule = spec_of(collator).trains_on_prompt
    if rule == "always" or (rule == "unless labelled" and "labels" not in names):
        for name in sorted(unread.intersection(PROMPT_MASKS)):
            warn(prompt_notice(name))
