"""Builds an attached trainer's DataLoaders from its current collator, rows and arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import seed_worker

from fastcollate.base import private_api
from fastcollate.base.protocols import CollateFn, Columns
from fastcollate.collators.inputs.arrow_tables import is_dataset
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.data.sources.kinds import is_stream
from fastcollate.data.sources.previewed import Previewed
from fastcollate.model.leaks.remedies import Remedy
from fastcollate.trainer import collator_copies
from fastcollate.trainer.budget import Budget, seed_of
from fastcollate.trainer.checkpoints import TrainingLoader
from fastcollate.trainer.collating import Collating, Training, keeping
from fastcollate.trainer.known_trainers import ranks_share_batches
from fastcollate.trainer.resuming import PlannedBatches, PlannedStream


@contextmanager
def for_evaluation(
    trainer: Trainer, budget: Budget | None, remedy: Remedy, gathers: bool
) -> Iterator[None]:
    """Within the block, the trainer's `data_collator` is wrapped for evaluation.

    `gathers` says whether the predictions are kept, in which case rows must not share a line.
    """
    collator, gathers = trainer.data_collator, gathers and not trainer.args.prediction_loss_only
    if gathers or (budget and budget.pack):
        collator = collator_copies.padded(collator)
    collator = collator_copies.with_options(collator, remedy.layout)
    spec = spec_of(collator)
    with keeping(trainer, collator) as hidden:
        collate = Collating(collator, hidden, remedy if spec.layout == "packed" else Remedy())
        if gathers and spec.reads_packs:
            collate._check_batch = partial(_check_lines, spec.ids)
        with _using(trainer, collate):
            yield


def _check_lines(ids: str, batch: Columns, rows: int) -> None:
    """Raises if a batch has more lines than rows, since predictions would be lost.

    accelerate cuts the last predictions to the count of rows, to drop those that it repeats.
    """
    if (lines := len(batch.get(ids, ()))) > rows:
        raise ValueError(
            f"the rows are packs, and {rows} of them gave {lines} lines, but the trainer keeps one "
            "prediction for each row; evaluate on the rows as they were before packing"
        )


def for_training(
    trainer: Trainer, stock: Callable[[], DataLoader], budget: Budget | None, remedy: Remedy
) -> TrainingLoader:
    args = trainer.args
    collator = budget.collator(trainer.data_collator) if budget else trainer.data_collator
    collator = collator_copies.with_options(collator, remedy.layout)
    # Ranks that work on one batch must mask it alike.
    rank, ranks = (0, 1) if ranks_share_batches(trainer) else (args.process_index, args.world_size)
    with keeping(trainer, collator) as hidden:
        collate = Training(collator, hidden, remedy, seed=seed_of(args), rank=rank, ranks=ranks)
        if budget is None:
            with _using(trainer, collate):
                return TrainingLoader(stock(), collate)
        collate._check_batch = partial(budget.check, spec_of(collator))
        data, sampler = budget.plan(trainer, collator)
        planned: PlannedBatches | PlannedStream
        if is_stream(trainer.train_dataset):
            mean_rows = _mean_over_ranks(trainer, len(data) / len(sampler))
            planned = PlannedStream(
                partial(budget.plan_stream, args, Previewed.of(trainer), collator)
            )
            loader = _prepared(trainer, planned, collate, batch_size=None)
        else:
            mean_rows = len(data) / (len(sampler) * args.world_size)
            planned = PlannedBatches(sampler)
            loader = _prepared(trainer, data, collate, batch_sampler=planned)
    answers = spec_of(collator).answers
    mean_lines = mean_rows * (answers.lines if answers else 1)
    batching = _described(planned.sampler.state_dict(), args)
    return TrainingLoader(loader, collate, planned, batching, mean_lines)


def _mean_over_ranks(trainer: Trainer, value: float) -> float:
    """Averages `value` over the ranks if the stream is split by node, since their rows differ."""
    if getattr(trainer.train_dataset, "_distributed", None) is None:
        return value
    return float(
        trainer.accelerator.reduce(torch.tensor(value, device=trainer.args.device), "mean")
    )


@contextmanager
def _using(trainer: Trainer, collate: Collating) -> Iterator[None]:
    collator, trainer.data_collator = trainer.data_collator, collate
    try:
        yield
    finally:
        trainer.data_collator = collator


def _prepared(
    trainer: Trainer, data: Dataset, collate: CollateFn, **batching: object
) -> DataLoader:
    args = trainer.args
    if not is_dataset(data):
        collate = private_api.COLLATOR_WITH_REMOVED_COLUMNS.of(trainer)(
            collate, description="Training"
        )
    workers = args.dataloader_num_workers
    # Persistent workers draw their seed once a run, so a resumed run would shift its dropout.
    generator = torch.Generator().manual_seed(args.seed)
    loader = DataLoader(
        data,
        **batching,
        collate_fn=collate,
        num_workers=workers,
        pin_memory=args.dataloader_pin_memory,
        persistent_workers=args.dataloader_persistent_workers,
        generator=generator if args.dataloader_persistent_workers else None,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        worker_init_fn=partial(seed_worker, num_workers=workers, rank=args.process_index),
    )
    # The batches are this rank's already. `accelerator.prepare` would deal them out again.
    return prepare_data_loader(
        loader,
        trainer.accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=True,
        dispatch_batches=False,
        non_blocking=trainer.accelerator.non_blocking,
    )


def _described(state: dict[str, Any], args: TrainingArguments) -> dict[str, Any]:
    """The settings that determine which batches a number of steps has used up."""
    names = ("rows", "max_tokens", "pack", "seed", "world_size", "drop_last")
    settings = state["settings"]
    described = {name: settings[name] for name in names} | {
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "sample": state["data"]["sample"],
        "order": state["order"],
    }
    if "stream" in state:
        described["sharded"] = settings["shard"] is not None
    if settings["mixture"] is not None:
        described["mixture"] = settings["mixture"]
    return described
