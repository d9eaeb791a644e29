"""An attached trainer's DataLoaders, for the collator, rows and arguments that it has now."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from fastcollate.sources.arrow import is_dataset
from fastcollate.trainer.budget import Budget, ranks_share_batches, seed_of
from fastcollate.trainer.collating import Collating, Training
from fastcollate.trainer.columns import keeping
from fastcollate.trainer.progress import Run


@contextmanager
def for_evaluation(trainer: Any) -> Iterator[None]:
    collator = trainer.data_collator
    with keeping(trainer, collator) as hidden, _using(trainer, Collating(collator, hidden)):
        yield


def for_training(trainer: Any, stock: Callable[[], Any], budget: Budget | None) -> Run:
    args = trainer.args
    collator = budget.collator(trainer.data_collator) if budget else trainer.data_collator
    # Ranks that work on one batch must mask it alike.
    place = (0, 1) if ranks_share_batches(trainer) else (args.process_index, args.world_size)
    with keeping(trainer, collator) as hidden:
        collate = Training(collator, hidden, seed_of(args), *place)
        if budget is None:
            with _using(trainer, collate):
                return Run(stock(), collate, None, None)
        data, plan = budget.plan(trainer, collator)
        loader = _prepared(trainer, data, plan.batch_sampler, collate)
    mean_rows = len(data) / (len(plan) * args.world_size)
    return Run(loader, collate, _described(plan.state_dict(), args), mean_rows)


@contextmanager
def _using(trainer: Any, collate: Collating) -> Iterator[None]:
    collator, trainer.data_collator = trainer.data_collator, collate
    try:
        yield
    finally:
        trainer.data_collator = collator


def _prepared(trainer: Any, data: Any, sampler: Any, collate: Any) -> Any:
    args = trainer.args
    if not is_dataset(data):
        collate = trainer._get_collator_with_removed_columns(collate, description="Training")
    workers = args.dataloader_num_workers
    # Persistent workers draw their seed once a run, so a resumed run would shift its dropout.
    generator = torch.Generator().manual_seed(args.seed)
    loader = DataLoader(
        data,
        batch_sampler=sampler,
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
        non_blocking=trainer.accelerator.non_blocking,
    )


def _described(state: dict[str, Any], args: Any) -> dict[str, Any]:
    """All that decides which batches a number of steps has used up."""
    names = ("rows", "max_tokens", "pack", "seed", "world_size", "drop_last")
    return {name: state["settings"][name] for name in names} | {
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "sample": state["data"]["sample"],
        "order": state["order"],
    }
