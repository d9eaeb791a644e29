"""Training batches by a budget of tokens or in packs, and the trainers that can't take them."""

from __future__ import annotations

import copy
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from fastcollate import trl
from fastcollate.arrow import zero_copy
from fastcollate.leaks.check import check_packing
from fastcollate.loader.loader import Loader
from fastcollate.options import bounded
from fastcollate.sources.arrow import is_dataset
from fastcollate.trainer.columns import keeping

_ROWS_CHECKED = 4


@dataclass(frozen=True)
class Budget:
    max_tokens: int | None
    pack: int | None

    @classmethod
    def of(cls, max_tokens: int | None, pack: int | None) -> Budget | None:
        if max_tokens is not None and pack is not None:
            raise ValueError("max_tokens pads rows and pack joins them, so pass one")
        if max_tokens is not None:
            return cls(bounded("max_tokens", max_tokens, 1), None)
        return None if pack is None else cls(None, bounded("pack", pack, 1, bits=31))

    def collator(self, collator: Any) -> Any:
        """The one for training. Evaluation keeps the trainer's, whose rows can be gathered."""
        if self.pack is not None and getattr(collator, "padding_free", None) is False:
            collator = copy.copy(collator)
            collator.padding_free = True
        return collator

    def plan(self, trainer: Any, collator: Any) -> tuple[Any, Loader]:
        """The rows, with the columns that the trainer keeps, and this rank's batches of them."""
        if obstacle := _obstacle(trainer, collator, self.pack is not None):
            name = "max_tokens" if self.pack is None else "pack"
            raise ValueError(f"{name} can't be used with {obstacle}, or leave {name} out")
        args, data = trainer.args, trainer.train_dataset
        if is_dataset(data):
            data = read_in_place(trainer._remove_unused_columns(data, description="Training"))
        loader = Loader(
            data,
            # The sampler announces each epoch, which would undo a restored state.
            copy.copy(collator),
            max_tokens=self.max_tokens,
            pack=self.pack,
            shuffle=True,
            seed=seed_of(args),
            rank=args.process_index,
            world_size=args.world_size,
            drop_last=args.dataloader_drop_last,
        )
        if len(loader) == 0:
            raise ValueError(
                f"{len(data)} rows make no step on {args.world_size} ranks; add rows, or set "
                "dataloader_drop_last=False"
            )
        return data, loader

    def check(self, trainer: Any, collator: Any) -> None:
        collator = self.collator(collator)
        with keeping(trainer, collator):
            data, loader = self.plan(trainer, collator)
            if self.pack is None:
                return
            numbers = next((rows for rows in loader.batch_sampler if len(rows) > 1), [])
            if rows := [data[number] for number in numbers[:_ROWS_CHECKED]]:
                collate = trainer._get_collator_with_removed_columns(copy.copy(collator))
                _check_pack(trainer, collate, rows)


def _check_pack(trainer: Any, collate: Any, rows: list[Any]) -> None:
    batch = collate(rows)
    if "labels" in batch and batch["labels"].shape != batch["input_ids"].shape:
        raise ValueError(
            "pack needs a label for each token, since a model pools a pack as one row; "
            "pass max_tokens instead"
        )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        warnings.warn(
            "a sharded model can't run before training, so it was not checked for leaks between "
            "packed documents; run check_packing on a small model of its kind",
            stacklevel=5,
        )
        return
    with trainer.accelerator.autocast():
        report = check_packing(trainer.model, collate, rows=rows)
    if not report:
        raise ValueError(f"pack would change what this model learns. {report}")


def _obstacle(trainer: Any, collator: Any, packs: bool) -> str | None:
    """What is in the way, and what to do about it."""
    from torch.utils.data import IterableDataset
    from transformers import Trainer

    args, data = trainer.args, trainer.train_dataset
    if data is None:
        return "a trainer that has no train_dataset; give it one"
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        return "a stream, whose ranks could run out at different steps; use a Dataset"
    if isinstance(collator, trl.DataCollatorForPreference | trl.DataCollatorForReward):
        return "preference pairs, whose rows have no one length; set the batch size"
    kind = getattr(trainer, "_stock", type(trainer))
    for method in ("get_train_dataloader", "_get_dataloader", "_get_train_sampler"):
        if getattr(kind, method) is not getattr(Trainer, method):
            return f"{kind.__name__}.{method}, which it would bypass; remove that"
    if getattr(args, "train_sampling_strategy", None) == "sequential":
        return "train_sampling_strategy='sequential', since it reorders rows; unset that"
    if args.auto_find_batch_size:
        return "auto_find_batch_size, which could not shrink the batches; unset that"
    for option in ("split_batches", "dispatch_batches"):
        if getattr(trainer.accelerator, option):
            return f"{option}, since each rank makes its own batches; unset that"
    if args.n_gpu > 1:
        return "several GPUs in one process; start one process for each, with torchrun"
    if ranks_share_batches(trainer):
        return "tensor, context or sequence parallelism; use data parallelism alone"
    if packs and getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
        return "an encoder-decoder model; pass max_tokens instead"
    return None


def ranks_share_batches(trainer: Any) -> bool:
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(trainer.get_tp_size() > 1 or (config and config.non_data_parallel_size > 1))


def seed_of(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def read_in_place(dataset: Any) -> Any:
    """A subclass may fetch rows in its own way, and is left to."""
    return zero_copy(dataset) if type(dataset) is sys.modules["datasets"].Dataset else dataset
