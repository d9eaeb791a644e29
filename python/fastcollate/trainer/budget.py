"""Plans training batches for `max_tokens` or `pack`, and refuses trainers that can't take them."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments

from fastcollate.arrow import zero_copy
from fastcollate.base import private_api
from fastcollate.base.arguments import bounded
from fastcollate.base.protocols import CollateFn, Columns, Row
from fastcollate.collators.inputs.arrow_tables import is_dataset
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.data.loader.budget_check import check_budget
from fastcollate.data.loader.old_plans import OldPlan
from fastcollate.data.loader.row_sampler import RowSampler
from fastcollate.data.loader.settings import Settings, StepsAtWorldSize
from fastcollate.data.loader.sizes import Sizer
from fastcollate.data.loader.stream_sampler import StreamSampler
from fastcollate.data.sources.kinds import is_stream, source_of
from fastcollate.data.sources.previewed import Previewed
from fastcollate.data.sources.source import TokenColumn
from fastcollate.model.causality import has_encoder
from fastcollate.trainer import collator_copies
from fastcollate.trainer.known_trainers import ranks_share_batches, stock_class

# Of the first this many batches, the one with the most rows is tried on the model.
_BATCHES_READ = 1024
# `CheckpointCallback` keeps the real collator's epoch and state, so the samplers must not.
_NO_COLLATOR = list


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
        """The collator for training, which must join rows under `pack`."""
        return collator if self.pack is None else collator_copies.packed(collator)

    def check(self, spec: CollatorSpec, batch: Columns, _rows: int) -> None:
        check_budget(batch, spec, self.max_tokens, self.pack, None)

    def plan(
        self, trainer: Trainer, collator: CollateFn, rank: int | None = None
    ) -> tuple[Dataset, RowSampler]:
        """The rows, with the columns that the trainer keeps, and the sampler of a rank's batches.

        For a stream, these are its first rows, planned as if for one rank.
        """
        if obstacle := _obstacle(trainer, collator, self.pack is not None):
            name = "max_tokens" if self.pack is None else "pack"
            raise ValueError(f"{name} can't be used with {obstacle}, or leave {name} out")
        args, data = trainer.args, trainer.train_dataset
        rank, world_size = args.process_index if rank is None else rank, args.world_size
        if is_stream(data):
            data, rank, world_size = Previewed.of(trainer).first, 0, 1
        elif is_dataset(data):
            data = read_in_place(
                private_api.REMOVE_UNUSED_COLUMNS.of(trainer)(data, description="Training")
            )
        sizer = Sizer.of(collator, self._settings(args, world_size))
        sampler = RowSampler(data, _NO_COLLATOR, sizer, rank)
        if len(sampler) == 0:
            raise ValueError(
                f"{len(data)} rows make no step on {args.world_size} ranks; add rows, or set "
                "dataloader_drop_last=False"
            )
        return data, sampler

    def plan_stream(
        self,
        args: TrainingArguments,
        data: Previewed,
        collator: CollateFn,
        ranks: StepsAtWorldSize | None,
        old: OldPlan,
    ) -> StreamSampler:
        """The sampler of a stream: this rank's or, given an earlier run's `ranks`, its rank 0's.

        All ranks read the whole stream, unless it is split by node.
        """
        rank, settings = args.process_index, self._settings(args, args.world_size)
        if ranks is not None:
            rank, settings = 0, ranks.apply_to(settings)
        sizer = Sizer.of(collator, settings)
        return StreamSampler(data, _NO_COLLATOR, sizer, rank, None, bool(data._distributed), old)

    def _settings(self, args: TrainingArguments, world_size: int) -> Settings:
        return Settings(
            batch_size=None,
            max_tokens=self.max_tokens,
            pack=self.pack,
            shuffle=True,
            seed=bounded("seed", seed_of(args), 0, bits=64),
            world_size=world_size,
            drop_last=bool(args.dataloader_drop_last),
        )

    def trial_batches(
        self, trainer: Trainer, collator: CollateFn, window: int | None
    ) -> tuple[list[list[Row]], NDArray[np.int64]]:
        """Returns batches to try the model on, and the lengths of all rows.

        One batch is a full one. A second has the longest row, if that is longer than the attention
        `window`. All ranks try the same batches, so that they find the same layout or all raise.
        """
        data, sampler = self.plan(trainer, collator, rank=0)
        batches = [max(islice(sampler, _BATCHES_READ), key=len)]
        spec = spec_of(collator)
        lengths = source_of(data, spec.fields).lengths([TokenColumn((spec.ids,))])[0].longest
        if window is not None and lengths.max() > window:
            batches.append(sampler.keys_of(np.array([lengths.argmax(), lengths.argmin()])))
        return [[data[number] for number in numbers] for numbers in batches], lengths


def _obstacle(trainer: Trainer, collator: CollateFn, packs: bool) -> str | None:
    """Why the trainer can't take a budget, and what to do about it; `None` if it can."""
    args, data = trainer.args, trainer.train_dataset
    if data is None:
        return "a trainer that has no train_dataset; give it one"
    kind = stock_class(trainer)
    # KTO asks for its rows in order, but each row already holds the other row's answer that it
    # needs, so the rows may be reordered.
    is_kto = private_api.GET_TRAIN_SAMPLER.of(kind).__module__ == "trl.trainer.kto_trainer"
    bypassed = ["get_train_dataloader", private_api.GET_DATALOADER.name]
    bypassed += [] if is_kto else [private_api.GET_TRAIN_SAMPLER.name]
    for method in bypassed:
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
    if packs and has_encoder(trainer.model):
        return "an encoder-decoder model; pass max_tokens instead"
    if packs and spec_of(collator).layout != "packed":
        return (
            "a collator that has no packed layout, as those for language modelling and token "
            "classification have; pass max_tokens instead"
        )
    return None


def seed_of(args: TrainingArguments) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def read_in_place(dataset: Dataset) -> Dataset:
    """Wraps a `datasets.Dataset` in `zero_copy`, but no subclass, which may fetch differently."""
    return zero_copy(dataset) if type(dataset) is sys.modules["datasets"].Dataset else dataset
