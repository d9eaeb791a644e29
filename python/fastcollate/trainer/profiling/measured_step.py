"""Runs a trainer's data loading and loss on a copy of it, which logs and counts nothing."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import Trainer

from fastcollate.base import private_api
from fastcollate.base.protocols import Columns
from fastcollate.model import properties
from fastcollate.model.compaction.compact_options import CompactOptions
from fastcollate.model.compaction.compact_report import CompactReport
from fastcollate.model.compaction.readers import OutputUsage
from fastcollate.model.tensors import map_tensors
from fastcollate.trainer import known_trainers, regrouping
from fastcollate.trainer.compacting import CompactState
from fastcollate.trainer.known_trainers import is_online, stock_class

# Keeps small gradients from vanishing in float16. A power of two rounds nothing.
_SCALE = 256.0


def stand_in(trainer: Trainer) -> Trainer:
    """A copy of the trainer that shares the model, but not the arguments, counters or metrics."""

    def copied(value: Any, depth: int) -> Any:
        if isinstance(value, Tensor) and value.ndim == 0:
            return value.clone()
        if not isinstance(value, dict | list | deque) or not depth:
            return value
        twin = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = copied(item, depth - 1)
        return twin

    double = copy.copy(trainer)
    own = {name: value for name, value in vars(trainer).items() if "dataset" not in name}
    vars(double).update(copied(own, 4), log=lambda *_, **__: None)
    double.args, double.state = copy.copy(trainer.args), copy.copy(trainer.state)
    double.args.report_to = []
    # The training loop sets it, and some losses read it.
    vars(double).setdefault("current_gradient_accumulation_steps", 1)
    return double


def fetch(trainer: Trainer, count: int, size: int | None = None) -> tuple[list[Any], list[float]]:
    """Returns the first batches, and the seconds waited for each.

    A copy of the collator makes them, so the original's random state stays as it was.
    """
    loaders = private_api.PREPARED_DATALOADERS.of(trainer.accelerator)
    double, prepared = stand_in(trainer), list(loaders)
    shared = (getattr(trainer.data_collator, name, None) for name in ("tokenizer", "model"))
    kept = [trainer, trainer.model, trainer.processing_class, *shared]
    double.data_collator = copy.deepcopy(trainer.data_collator, {id(one): one for one in kept})
    if hasattr(trainer, "_fastcollate"):
        own = trainer._fastcollate
        double._fastcollate = replace(own, callback=copy.copy(own.callback))
    if size is not None:
        double.args.per_device_train_batch_size = size
        private_api.TRAIN_BATCH_SIZE.set(double, size)
    loader, batches, waits = double.get_train_dataloader(), [], []
    try:
        start = time.perf_counter()
        for batch in islice(loader, count):
            waits.append(time.perf_counter() - start)
            batches.append(map_tensors(Tensor.cpu, batch))
            start = time.perf_counter()
    finally:
        loaders[:] = prepared
        # accelerate treats a loader as the active one until its `end` is called.
        if loader in trainer.accelerator.gradient_state.dataloader_references:
            loader.end()
    if not batches:
        raise ValueError("the trainer's train_dataset gives no batch; add rows")
    return batches, waits


def generate(trainer: Trainer, prompts: Any) -> tuple[Columns, Columns]:
    """One of GRPO's or RLOO's micro-batches, as stock makes it and as `compact` does.

    The rewards are made up. Each step's answers are sorted by length, so the middle is typical.
    """
    if any(
        getattr(trainer, name, None) for name in ("tools", "environment_factories", "rollout_func")
    ):
        raise ValueError(
            "profile would have to call this trainer's tools, environments or rollout_func; "
            "profile one that is built without them"
        )
    double, device = stand_in(trainer), trainer.args.device
    shape = len(prompts) * trainer.args.world_size, len(trainer.reward_funcs)
    private_api.CALCULATE_REWARDS.set(double, lambda *_: torch.rand(shape, device=device))
    private_api.BUFFERED_INPUTS.set(double, None)
    private_api.MICRO_STEP.set(double, 0)
    double.state.global_step = 0
    trainer.model.train()
    private_api.PREPARE_INPUTS.of(stock_class(trainer))(double, prompts)
    buffered = private_api.BUFFERED_INPUTS.of(double)
    stock = ours = buffered[: trainer.args.gradient_accumulation_steps]
    if not regrouping.obstacle(trainer):
        ours = regrouping.regrouped(stock, trainer.pad_to_multiple_of)
    return stock[len(stock) // 2], ours[len(ours) // 2]


class MeasuredStep:
    """The forward and backward pass of one batch. Use it in a dry run."""

    def __init__(self, trainer: Trainer, model: Module) -> None:
        self.trainer, self.model, self._output_usage = trainer, model, OutputUsage()
        owners = [model, *known_trainers.loss_modules(trainer)]
        self._weights = list({id(x): x for one in owners for x in one.parameters()}.values())

    def run(
        self, batch: Columns, options: CompactOptions
    ) -> tuple[dict[int, Tensor], CompactReport]:
        """Runs the step. Returns the gradients by each weight's `id`, and `compact`'s report."""
        trainer, report, double = self.trainer, CompactReport(), stand_in(self.trainer)
        if not is_online(trainer):
            batch = private_api.PREPARE_INPUTS.of(double)(batch)
        batch = map_tensors(Tensor.clone, batch)  # A loss may write into it.
        _, items = Trainer.get_batch_samples(double, iter([batch]), 1, trainer.args.device)
        caller = known_trainers.caller_of(trainer, self.model, is_training=True)
        caller = replace(caller, labels=batch.get("labels"))
        compaction = CompactState(options, self._output_usage)
        self.model.train()
        with (
            self._own_gradients(),
            compaction.through_backward(trainer, self.model, caller, report),
        ):
            # Before training, the model does not have its autocast yet.
            with (
                compaction.active(trainer, self.model, caller, report),
                properties.autocast_of(trainer),
            ):
                compute = stock_class(trainer).compute_loss
                loss = compute(double, self.model, batch, num_items_in_batch=items).mean()
            (loss * _SCALE).backward()
            return {id(one): one.grad for one in self._weights if one.grad is not None}, report

    def seconds(self, batch: Columns, options: CompactOptions) -> float:
        start = self._now()
        self.run(batch, options)
        return self._now() - start

    def on_any_rank(self, is_true: bool) -> bool:
        """Whether `is_true` holds on any rank.

        A loss may gather from all ranks, so all must decide alike and make the same calls.
        """
        flag = torch.tensor(float(is_true), device=self.trainer.args.device)
        return bool(self.trainer.accelerator.reduce(flag) > 0)

    @contextmanager
    def _own_gradients(self) -> Iterator[None]:
        """Sets the weights' gradients and gradient hooks aside, and restores them afterwards.

        Some optimizers take their step in such a hook, as soon as a weight has its gradient.
        `autograd.grad` would need none of this, but can't pass through a reentrant checkpoint.
        """
        hooks = [one._post_accumulate_grad_hooks or {} for one in self._weights]
        saved = [(one.grad, dict(own)) for one, own in zip(self._weights, hooks, strict=True)]
        try:
            for weight, own in zip(self._weights, hooks, strict=True):
                weight.grad = None
                own.clear()
            yield
        finally:
            for weight, own, (gradient, before) in zip(self._weights, hooks, saved, strict=True):
                weight.grad = gradient
                own.update(before)

    def _now(self) -> float:
        if self.trainer.args.device.type != "cpu":
            torch.accelerator.synchronize(self.trainer.args.device)
        return time.perf_counter()
