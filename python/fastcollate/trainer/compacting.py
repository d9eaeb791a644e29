"""The methods by which a trainer compacts its batches."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fastcollate.compaction.batches import attention_masks
from fastcollate.compaction.hooks import compacting
from fastcollate.compaction.proof import Proof
from fastcollate.compaction.rehearsal import has_reentrant_checkpoints
from fastcollate.compaction.trial import Run
from fastcollate.compaction.ways import LAYOUTS, WAYS, Choice, Usage, Way
from fastcollate.protocols import Column, Columns
from fastcollate.trainer.budget import ranks_share_batches
from fastcollate.trainer.versions import stock_class

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


@dataclass
class Compaction:
    wanted: Choice
    # By model, since a search for hyperparameters makes a new one for each run.
    proofs: WeakKeyDictionary[Module, dict[Hashable, Proof]] = field(
        default_factory=WeakKeyDictionary
    )
    # Of the training step that is under way.
    step: tuple[Proof, Usage] | None = None

    def proof(self, trainer: Trainer, *, is_training: bool, **changes: Any) -> Proof:
        all_models = models_of(trainer)
        known = self.proofs.setdefault(all_models[0], {})
        key = (is_training, *changes.values())
        if key not in known:
            is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
            wanted = replace(self.wanted, **changes)
            wanted = replace(wanted, is_one_part=wanted.is_one_part or is_sharded)
            if not is_training:
                kept = {"split", "sparse"} if wanted.is_loss_only else {"split"}
                wanted = replace(wanted, ways=wanted.ways & kept)
            known[key] = Proof(
                all_models,
                wanted,
                _obstacles(trainer, wanted, is_training),
                has_gradient=is_training and not is_sharded,
                is_shared=trainer.args.world_size > 1 and torch.distributed.is_initialized(),
            )
        return known[key]


class Compacting(Trainer):  # type: ignore[misc]
    _compaction: Compaction

    def training_step(self, model: Module, inputs: Columns, *args: Any, **kwargs: Any) -> Any:
        own, is_ddp = self._compaction, isinstance(model, DistributedDataParallel)
        # DDP can't take a weight's gradient from several reentrant checkpoints in one pass.
        is_one_part = is_ddp and has_reentrant_checkpoints(model)
        proof = own.proof(self, is_training=True, is_one_part=is_one_part)
        if proof.is_due():
            items = args[0] if args else kwargs.get("num_items_in_batch")
            run = loss_of(self, proof, model.module if is_ddp else model, items)
            proof.check(models_of(self), dict(self._prepare_inputs(inputs)), run)
        usage = Usage()
        own.step = proof, usage
        try:
            loss = super().training_step(model, inputs, *args, **kwargs)
        finally:
            own.step = None
        proof.log(usage, "In training")
        usage.check_gradients()
        return loss

    def compute_loss(self, model: Module, inputs: Columns, *args: Any, **kwargs: Any) -> Any:
        if self._compaction.step is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        proof, usage = self._compaction.step
        # An overridden `training_step` may ask for the outputs.
        is_loss_only = not (args[0] if args else kwargs.get("return_outputs"))
        with hooked(self, proof, replace(proof.choice, is_loss_only=is_loss_only), inputs, usage):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: Module, inputs: Columns, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        def predict(trainer: Trainer, model: Module, batch: Columns) -> Any:
            step = stock_class(trainer).prediction_step
            return step(trainer, model, batch, prediction_loss_only, *args, **kwargs)

        def run(rows: Columns, choice: Choice, usage: Usage) -> list[Tensor]:
            masks = list(attention_masks(rows))
            with hooked(self, proof, choice, rows, usage):
                inner = model.module if isinstance(model, DistributedDataParallel) else model
                return list(_without_padding(predict(stand_in(self), inner, rows)[:2], masks))

        if getattr(self.args, "predict_with_generate", False) and not prediction_loss_only:
            return predict(self, model, inputs)
        is_loss_only = bool(prediction_loss_only)
        proof = self._compaction.proof(self, is_training=False, is_loss_only=is_loss_only)
        if proof.is_due():
            proof.check(models_of(self), dict(self._prepare_inputs(inputs)), run)
        usage = Usage()
        with hooked(self, proof, proof.choice, inputs, usage):
            result = predict(self, model, inputs)
        proof.log(usage, "In evaluation")
        return result


def models_of(trainer: Trainer) -> list[Module]:
    """The one that is trained, and DPO's reference."""
    found = (trainer.model, getattr(trainer, "ref_model", None))
    return [trainer.accelerator.unwrap_model(model) for model in found if isinstance(model, Module)]


def hooked(
    trainer: Trainer, proof: Proof, choice: Choice, batch: Columns, usage: Usage
) -> AbstractContextManager[None]:
    targets = zip(models_of(trainer), proof.anatomies, strict=True)
    return compacting(list(targets), choice, batch.get("labels"), usage)


def loss_of(trainer: Trainer, proof: Proof, model: Module, items: object) -> Run:
    """The trainer's own loss in training, which logs and counts nothing. Run it in a rehearsal."""

    def run(rows: Columns, choice: Choice, usage: Usage) -> list[Tensor]:
        model.train()
        double = stand_in(trainer)
        compute = stock_class(trainer).compute_loss
        with hooked(trainer, proof, choice, rows, usage), double.compute_loss_context_manager():
            return [compute(double, model, rows, num_items_in_batch=items).mean()]

    return run


def stand_in(trainer: Trainer) -> Trainer:
    """A copy with its own counters and metrics, which logs nothing."""

    def copied(value: Any, depth: int) -> Any:
        if not isinstance(value, dict | list) or not depth:
            return value
        twin = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = copied(item, depth - 1)
        return twin

    double = copy.copy(trainer)
    own = {name: value for name, value in vars(trainer).items() if "dataset" not in name}
    vars(double).update(copied(own, 4), log=lambda *_, **__: None)
    # The training loop sets it, and some losses read it.
    vars(double).setdefault("current_gradient_accumulation_steps", 1)
    return double


def _without_padding(found: Column, masks: list[Tensor]) -> Iterator[Tensor]:
    if isinstance(found, Tensor):
        for mask in masks:
            if found.shape[: mask.ndim] == mask.shape:
                found = found[mask.to(found.device).bool()]
        yield found
    elif isinstance(found, Mapping | tuple | list):
        for item in found.values() if isinstance(found, Mapping) else found:
            yield from _without_padding(item, masks)


def _obstacles(trainer: Trainer, wanted: Choice, is_training: bool) -> dict[Way, str]:
    args, kind = trainer.args, stock_class(trainer)
    found: dict[Way, str] = {}
    methods = (kind.compute_loss, kind.prediction_step)[: 2 - is_training]
    is_stock = all(method.__module__.startswith(("transformers.", "trl.")) for method in methods)
    if not (is_stock or wanted.is_forced):
        found["sparse"] = f"{kind.__name__} has its own loss, which may read the logits"
    if args.neftune_noise_alpha and is_training:
        found |= dict.fromkeys(LAYOUTS, "NEFTune scales its noise by the batch's width")
    if args.torch_compile or args.device.type == "xla":
        found |= dict.fromkeys(WAYS, "a compiled model would be compiled again for each shape")
    if args.n_gpu > 1:
        found |= dict.fromkeys(WAYS, "one process drives several GPUs; start one for each")
    if ranks_share_batches(trainer):
        found |= dict.fromkeys(WAYS, "tensor, context and sequence parallelism are unsupported")
    return found
