"""Training batches by a budget of tokens or in packs, and the trainers that can't take them."""

from __future__ import annotations

import copy
import sys
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastcollate.arrow import zero_copy
from fastcollate.collation.foreign import needs_of
from fastcollate.collation.needs import Needs
from fastcollate.loader.bounds import check_budget
from fastcollate.loader.loader import Loader
from fastcollate.loader.settings import Stint
from fastcollate.options import bounded
from fastcollate.protocols import CollateFn, Columns, Row
from fastcollate.sources.arrow import is_dataset
from fastcollate.sources.kinds import Data, is_stream, source_of
from fastcollate.sources.source import TokenColumn
from fastcollate.trainer import layouts
from fastcollate.trainer.versions import stock_class

if TYPE_CHECKING:
    from torch.utils.data import Dataset
    from transformers import Trainer, TrainingArguments

    from fastcollate.sources.previewed import Previewed

# Of so many batches, the one with the most rows is tried on the model.
_BATCHES_READ = 1024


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

    def collator(self, collator: CollateFn) -> CollateFn:
        """The one for training."""
        return collator if self.pack is None else layouts.packed(collator)

    def check(self, needs: Needs, batch: Columns, _rows: int) -> None:
        check_budget(batch, needs, self.max_tokens, self.pack, None)

    def plan(
        self, trainer: Trainer, collator: CollateFn, rank: int | None = None
    ) -> tuple[Dataset, Loader]:
        """The rows, with the columns that the trainer keeps, and a rank's batches of them.

        Of a stream, these are its first rows, as if for one rank.
        """
        if obstacle := _obstacle(trainer, collator, self.pack is not None):
            name = "max_tokens" if self.pack is None else "pack"
            raise ValueError(f"{name} can't be used with {obstacle}, or leave {name} out")
        from fastcollate.sources.previewed import Previewed

        args, data = trainer.args, trainer.train_dataset
        ranks = {
            "rank": args.process_index if rank is None else rank,
            "world_size": args.world_size,
        }
        if is_stream(data):
            data, ranks = Previewed.of(trainer).first, {"rank": 0, "world_size": 1}
        elif is_dataset(data):
            data = read_in_place(trainer._remove_unused_columns(data, description="Training"))
        # A copy, since the sampler announces each epoch, which would undo a restored state.
        loader = self._loader(args, data, copy.copy(collator), **ranks)
        if len(loader) == 0:
            raise ValueError(
                f"{len(data)} rows make no step on {args.world_size} ranks; add rows, or set "
                "dataloader_drop_last=False"
            )
        return data, loader

    def plan_stream(
        self, args: TrainingArguments, data: Previewed, collator: CollateFn, stint: Stint | None
    ) -> Loader:
        """Its batches are lists of rows. All ranks read the stream, unless it is split by node."""
        from fastcollate.trainer.streams import Planning

        ranks = {"rank": args.process_index, "world_size": args.world_size}
        if stint is not None:
            ranks = {"rank": 0, "world_size": stint.world_size, "drop_last": stint.drop_last}
        return self._loader(
            args, data, Planning(collator), **ranks, sharded=bool(data._distributed)
        )

    def _loader(
        self, args: TrainingArguments, data: Data, collator: CollateFn, **options: Any
    ) -> Loader:
        own = {"shuffle": True, "seed": seed_of(args), "drop_last": args.dataloader_drop_last}
        return Loader(data, collator, max_tokens=self.max_tokens, pack=self.pack, **own | options)

    def trial_batches(
        self, trainer: Trainer, collator: CollateFn, window: int | None
    ) -> tuple[list[list[Row]], NDArray[np.int64]]:
        """Rows to try the model on, and the lengths of all: a full batch, and the longest row if it
        is past the `window`.

        All ranks try the same ones, so that they find the same layout or all raise.
        """
        data, loader = self.plan(trainer, collator, rank=0)
        batches = [max(islice(loader.batch_sampler, _BATCHES_READ), key=len)]
        needs = needs_of(collator)
        lengths = source_of(data, needs.fields).lengths([TokenColumn((needs.ids,))])[0].longest
        if window is not None and lengths.max() > window:
            batches.append(
                loader.batch_sampler._keys(np.array([lengths.argmax(), lengths.argmin()]))
            )
        return [[data[number] for number in numbers] for numbers in batches], lengths


def _obstacle(trainer: Trainer, collator: CollateFn, packs: bool) -> str | None:
    """What is in the way, and what to do about it."""
    from transformers import Trainer

    args, data = trainer.args, trainer.train_dataset
    if data is None:
        return "a trainer that has no train_dataset; give it one"
    kind = stock_class(trainer)
    # KTO asks for its rows in order, but each of them brings the other row's answer that it needs.
    is_kto = kind._get_train_sampler.__module__ == "trl.trainer.kto_trainer"
    for method in ("get_train_dataloader", "_get_dataloader", "_get_train_sampler")[: 3 - is_kto]:
        if getattr(kind, method) is not getattr(Trainer, method):
            return f"{kind.__name__}.{method}, which it would bypass; remove that"
    if getattr(args, "train_sampling_strategy", None) == "sequential" and not is_kto:
        return "train_sampling_strategy='sequential', since it reorders rows; unset that"
    if is_stream(data) and args.dataloader_num_workers:
        return (
            "workers on a stream, which it must read in one process; set dataloader_num_workers=0"
        )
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
    if packs and needs_of(collator).layout != "packed":
        return (
            "a collator that has no packed layout, as those for language modelling and token "
            "classification have; pass max_tokens instead"
        )
    return None


def ranks_share_batches(trainer: Trainer) -> bool:
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(trainer.get_tp_size() > 1 or (config and config.non_data_parallel_size > 1))


def seed_of(args: TrainingArguments) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def read_in_place(dataset: Dataset) -> Dataset:
    """A subclass may fetch rows in its own way, and is left to."""
    return zero_copy(dataset) if type(dataset) is sys.modules["datasets"].Dataset else dataset
