"""Implements `attach`, which makes the trainer an instance of a subclass with our methods.

Wrappers set on the object would refer back to it, and make a reference cycle. The trainer, its
model and its workers would then outlive `del trainer`, until the next garbage collection.
"""

from __future__ import annotations

from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from inspect import isfunction
from typing import TYPE_CHECKING, Any

from fastcollate.base import private_api
from fastcollate.base.private_api import Stock
from fastcollate.base.protocols import CollateFn
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.data.sources.previewed import previewing
from fastcollate.model.compaction.compact_options import CompactOptions
from fastcollate.model.leaks.remedies import Remedy
from fastcollate.trainer import loaders, loss_weights
from fastcollate.trainer.budget import Budget, read_in_place
from fastcollate.trainer.checkpoints import CheckpointCallback
from fastcollate.trainer.collating import warn_of_unread
from fastcollate.trainer.compacting import CompactMixin, CompactState, OnlineCompactMixin
from fastcollate.trainer.known_trainers import check_collates, is_online, stock_class
from fastcollate.trainer.loss_weights import gathering_unevenly
from fastcollate.trainer.packing_layout import find_packing_layout
from fastcollate.trainer.replacement import check_labels, guard_labels, has_replacement, replacement
from fastcollate.trainer.resuming import PlannedBatches

if TYPE_CHECKING:
    from datasets import Dataset
    from torch import Tensor
    from torch.utils.data import DataLoader
    from transformers import Trainer, TrainerState, TrainingArguments
else:
    Trainer = object


@dataclass
class _Attachment:
    budget: Budget | None = None
    remedy: Remedy = field(default_factory=Remedy)
    callback: CheckpointCallback = field(default_factory=CheckpointCallback)
    # The loss weights of the step's remaining batches, and of the batch being trained on.
    waiting: deque[Tensor] = field(default_factory=deque)
    weight: Tensor | None = None


class CollatingMixin(Trainer):  # type: ignore[misc]
    _fastcollate: _Attachment

    def get_train_dataloader(self) -> DataLoader:
        attachment = self._fastcollate
        made = loaders.for_training(
            self, super().get_train_dataloader, attachment.budget, attachment.remedy
        )
        attachment.callback.latest = made
        return made.loader

    @private_api.INNER_TRAINING_LOOP.override
    def _noting_the_checkpoint(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self._fastcollate.callback.checkpoint = kwargs.get("resume_from_checkpoint")
        return stock(*args, **kwargs)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        epochs, per_epoch, *others, steps = super().set_initial_training_values(*args, **kwargs)
        if self._fastcollate.budget is not None:
            schedule = self._fastcollate.callback.schedule(self.args, per_epoch)
            epochs, per_epoch, steps = schedule or (epochs, per_epoch, steps)
        return epochs, per_epoch, *others, steps

    def compare_trainer_and_checkpoint_args(
        self, args: TrainingArguments, state: TrainerState
    ) -> None:
        """Also steers a resumed run to the checkpoint's place in the data.

        The trainer calls this between loading its state and computing that place.
        """
        super().compare_trainer_and_checkpoint_args(args, state)
        self._fastcollate.callback.lead_to_place(state)

    @private_api.RUN_EPOCH.override
    def _with_this_epochs_length(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Runs an epoch with its true number of batches.

        transformers 5 measures its loader once, but an epoch may be longer than the first.
        """
        planned = getattr(self._fastcollate.callback.current, "planned", None)
        if isinstance(planned, PlannedBatches):
            updates = -(-len(planned) // self.args.gradient_accumulation_steps)
            kwargs |= {"steps_in_epoch": len(planned), "num_update_steps_per_epoch": updates}
        return stock(*args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        attachment, gathers = self._fastcollate, self.compute_metrics is not None
        with loaders.for_evaluation(self, attachment.budget, attachment.remedy, gathers):
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        attachment = self._fastcollate
        with loaders.for_evaluation(self, attachment.budget, attachment.remedy, gathers=True):
            return super().get_test_dataloader(*args, **kwargs)

    @private_api.REMOVE_UNUSED_COLUMNS.override
    def _reading_in_place(self, stock: Stock, *args: Any, **kwargs: Any) -> Dataset:
        return read_in_place(stock(*args, **kwargs))

    @private_api.REQUIRE_LABELS.override
    def _requiring_labels(
        self, stock: Stock, datasets: dict[str, Dataset], collator: CollateFn
    ) -> None:
        check_labels(stock, datasets, collator)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        current = self._fastcollate.callback.current
        found = loss_weights.of(self, batches, current.mean_rows if current else None)
        self._fastcollate.waiting = deque(found)
        return batches, None if found else items

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        attachment = self._fastcollate
        attachment.weight = attachment.waiting.popleft() if attachment.waiting else None
        is_uneven = (
            attachment.budget and self.args.world_size > 1 and spec_of(self.data_collator).answers
        )
        try:
            with gathering_unevenly(self.accelerator) if is_uneven else nullcontext():
                return super().training_step(*args, **kwargs)
        finally:
            attachment.weight = None

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result, weight = super().compute_loss(*args, **kwargs), self._fastcollate.weight
        return result if weight is None else loss_weights.apply(result, weight)


@cache
def _subclass(kind: type, *mixins: type) -> type:
    # Trainers put their class's name into logs and model cards.
    return type(kind.__name__, (*mixins, kind), {"__module__": __name__, "_stock": kind})


def attach_to(trainer: Trainer, budget: Budget | None, compact: CompactOptions | None) -> None:
    """Attaches to the trainer, which is changed only after every check has passed."""
    collates = compact is None or budget is not None or has_replacement(trainer.data_collator)
    _check_not_patched(trainer, collates=collates, compacts=compact is not None)
    remedy = None
    with previewing(trainer):
        if collates:
            check_collates(trainer)
            collator = replacement(trainer.data_collator)
            guard_labels(trainer, collator)
            training = budget.collator(collator) if budget else collator
            remedy = find_packing_layout(trainer, training, budget)
            warn_of_unread(trainer, collator)
            trainer.data_collator = collator
        _install(trainer, budget, remedy, compact)


def _check_not_patched(trainer: Trainer, *, collates: bool, compacts: bool) -> None:
    kinds = (kind for mixin in _mixins(trainer, collates, compacts) for kind in mixin.__mro__)
    methods = {name for kind in kinds for name, value in vars(kind).items() if isfunction(value)}
    if names := methods & vars(trainer).keys():
        raise ValueError(
            f"trainer.{min(names)} was set on the object, and would hide the one that attach adds; "
            "override it in a subclass instead"
        )


def _mixins(trainer: Trainer, collates: bool, compacts: bool) -> list[type]:
    return [
        *[CollatingMixin] * collates,
        *[OnlineCompactMixin if is_online(trainer) else CompactMixin] * compacts,
    ]


def _install(
    trainer: Trainer, budget: Budget | None, remedy: Remedy | None, compact: CompactOptions | None
) -> None:
    """Gives the trainer its new class, callback and state.

    Without a `remedy`, the trainer keeps the user's collator and its usual DataLoaders.
    """
    if isinstance(trainer, CollatingMixin) and remedy is None:
        trainer.remove_callback(trainer._fastcollate.callback)
    elif not isinstance(trainer, CollatingMixin) and remedy is not None:
        trainer._fastcollate = _Attachment()
        trainer.add_callback(trainer._fastcollate.callback)
    if remedy is not None:
        trainer._fastcollate.budget, trainer._fastcollate.remedy = budget, remedy
    trainer._compaction = compact and CompactState(compact)
    mixins = _mixins(trainer, remedy is not None, compact is not None)
    kind: type = stock_class(trainer)
    trainer.__class__ = _subclass(kind, *mixins)
    # Loaders with persistent workers are kept, and hold the collator that they were made with.
    vars(trainer).pop(private_api.EVAL_DATALOADERS.name, None)
