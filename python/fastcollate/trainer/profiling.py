"""Measures what `compact` would do for a trainer, on a copy of it."""

from __future__ import annotations

import copy
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import Module
from tqdm.auto import tqdm
from transformers import Trainer

from fastcollate.compaction.dry_run import dry_run
from fastcollate.compaction.options import METHODS, CompactOptions
from fastcollate.compaction.readers import Readings
from fastcollate.compaction.report import Report
from fastcollate.compaction.tensors import map_tensors
from fastcollate.leaks import models
from fastcollate.protocols import Columns
from fastcollate.trainer.compacting import Compaction, training_caller
from fastcollate.trainer.equal_budget import equal_budget
from fastcollate.trainer.replacement import has_replacement
from fastcollate.trainer.report import LEAST_GAIN, Profile, WayProfile
from fastcollate.trainer.versions import stock_class
from fastcollate.trainer.waste import Waste

_BATCHES = 16
# Quick steps are timed again until this is spent, and the best time counts.
_SECONDS, _MOST_ROUNDS = 3.0, 5
# The gradients of so many weights, spread over the model, are compared, and so much of each.
_WEIGHTS, _ELEMENTS = 16, 2**18
# Keeps small gradients from vanishing in float16. A power of two rounds nothing.
_SCALE = 256.0
_CHOICES = {
    "plain": CompactOptions(frozenset()),
    **{method: CompactOptions(frozenset([method]), is_forced=True) for method in METHODS},
    "together": CompactOptions(),
}


def measure(trainer: Trainer) -> Profile:
    found = (trainer.model, getattr(trainer, "ref_model", None))
    all_models = [trainer.accelerator.unwrap_model(one) for one in found if isinstance(one, Module)]
    model, args = all_models[0], trainer.args
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or models.is_sharded(model):
        raise ValueError(
            "a sharded model can't run before training; profile it in one process, without "
            "DeepSpeed or FSDP"
        )
    with ExitStack() as scope:
        total = 2 * len(_CHOICES) + 1
        progress = tqdm(desc="Profiling", total=total, disable=args.disable_tqdm, leave=False)
        scope.enter_context(progress)
        checkpoints = getattr(args, "activation_checkpointing", args.gradient_checkpointing)
        scope.enter_context(
            dry_run(all_models, keeps_dropout=True, keeps_hooks=True, adds_checkpoints=checkpoints)
        )
        batches, fetching = _fetch(trainer)
        has_decoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
        batch, waste = _typical(batches, has_decoder)
        step, budget = _Step(trainer, model, batch), equal_budget(trainer)
        progress.update()
        with dry_run(all_models, keeps_hooks=True):
            differences, problems = _compare_gradients(step, progress)
        times = _time(step, ["plain", *differences], progress)

    plain, ways = times["plain"], {}
    for method in METHODS:
        if method in times:
            ways[str(method)] = WayProfile(plain / times[method], differences[method])
        else:
            ways[method] = WayProfile(problem=problems[method])
    if args.dataloader_num_workers:  # They fetch while the model works.
        fetching = max(fetching - plain, 0.0)
    speedup = plain / times.get("together", plain)
    return Profile(
        seconds=plain,
        fetching=fetching / (fetching + plain),
        padding=waste.padding / max(waste.positions, 1),
        unlabelled=max(0.0, 1 - waste.labelled / waste.output_tokens) if waste.outputs else None,
        ways=ways,
        speedup=speedup,
        max_tokens=budget,
        call=_call(trainer, speedup, {name: way.speedup or 0 for name, way in ways.items()}),
    )


class _Step:
    """The trainer's own loss and its gradients, on one batch. It logs and counts nothing."""

    def __init__(self, trainer: Trainer, model: Module, batch: Columns) -> None:
        self.trainer, self.model, self._batch = trainer, model, trainer._prepare_inputs(batch)
        self._items = Trainer.get_batch_samples(
            trainer, iter([self._batch]), 1, trainer.args.device
        )[1]
        self._readings = Readings()

    def run(self, choice: str, weights: list[Tensor]) -> tuple[list[Tensor], Report]:
        # A loss may write into the batch.
        batch, report = map_tensors(Tensor.clone, self._batch), Report()
        caller = replace(training_caller(self.trainer, self.model), labels=batch.get("labels"))
        compaction, double = Compaction(_CHOICES[choice], self._readings), stand_in(self.trainer)
        self.model.train()
        with (
            compaction.active(self.trainer, self.model, caller, report),
            # Before training, the model does not have its autocast yet.
            models.autocast_of(self.trainer),
        ):
            compute = stock_class(self.trainer).compute_loss
            loss = compute(double, self.model, batch, num_items_in_batch=self._items).mean()
        return torch.autograd.grad(loss * _SCALE, weights, materialize_grads=True), report

    def on_any_rank(self, is_true: bool) -> bool:
        """A loss may gather from all ranks, so they must make the same calls."""
        flag = torch.tensor(float(is_true), device=self.trainer.args.device)
        return bool(self.trainer.accelerator.reduce(flag) > 0)


def _compare_gradients(step: _Step, progress: tqdm) -> tuple[dict[str, float], dict[str, str]]:
    """For each choice that changes the batch, how far its gradient differs. For each other, why."""
    weights, differences, problems = _some_weights(step.model), {}, {}
    for choice in _CHOICES:
        with models.keeping_generators(step.trainer.args.device):
            gradients, report = step.run(choice, weights)
        if step.on_any_rank(report.is_provisional):
            with models.keeping_generators(step.trainer.args.device):
                gradients, report = step.run(choice, weights)
        sample = torch.cat([one.flatten()[:_ELEMENTS].float().cpu() for one in gradients])
        if choice == "plain":
            plain = sample
        elif step.on_any_rank(bool(report.used)):
            differences[choice] = float((sample - plain).norm() / plain.norm().clamp(min=1e-30))
        problems[choice] = next(iter(report.reasons.values()), "the loss does not call the model")
        progress.update()
    return differences, problems


def _some_weights(model: Module) -> list[Tensor]:
    """Matrices where there are any. An embedding's gradient is large and mostly zero."""
    tables = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding)}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    found = [one for one in trained if one.ndim > 1 and id(one) not in tables] or trained
    # An odd step, since LoRA's matrices alternate, and at first one of each two has no gradient.
    return found[:: len(found) // _WEIGHTS | 1]


def _time(step: _Step, choices: list[str], progress: tqdm) -> dict[str, float]:
    weights = [weight for weight in step.model.parameters() if weight.requires_grad]
    device, times = step.trainer.args.device, dict.fromkeys(choices, float("inf"))
    progress.total, begun = progress.n + len(choices), time.perf_counter()
    for _ in range(_MOST_ROUNDS):
        for choice in choices:
            start = _now(device)
            step.run(choice, weights)
            times[choice] = min(times[choice], _now(device) - start)
            progress.update(progress.n < progress.total)
        if step.on_any_rank(time.perf_counter() - begun > _SECONDS):
            break
    return times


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


def _fetch(trainer: Trainer) -> tuple[list[Columns], float]:
    """The first batches, and the usual wait for one. The collator's generators don't move."""
    double, prepared = stand_in(trainer), list(trainer.accelerator._dataloaders)
    shared = (getattr(trainer.data_collator, name, None) for name in ("tokenizer", "model"))
    kept = [trainer, trainer.model, trainer.processing_class, *shared]
    double.data_collator = copy.deepcopy(trainer.data_collator, {id(one): one for one in kept})
    if hasattr(trainer, "_fastcollate"):
        own = trainer._fastcollate
        double._fastcollate = replace(own, callback=copy.copy(own.callback))
    loader, batches, waits = double.get_train_dataloader(), [], []
    try:
        start = time.perf_counter()
        for batch in islice(loader, _BATCHES):
            waits.append(time.perf_counter() - start)
            batches.append(map_tensors(Tensor.cpu, batch))
            start = time.perf_counter()
    finally:
        trainer.accelerator._dataloaders[:] = prepared
        # accelerate takes a loader for the active one until it is told otherwise.
        if loader in trainer.accelerator.gradient_state.dataloader_references:
            loader.end()
    if not batches:
        raise ValueError("the trainer's train_dataset gives no batch; add rows")
    # The first wait includes starting up, and accelerate reads one ahead, so the last may be none.
    return batches, statistics.mean(waits[1:-1] or waits)


def _typical(batches: list[Columns], has_decoder: bool) -> tuple[Columns, Waste]:
    """The batch whose share of padding is nearest to that of all, and the waste of all."""
    each = np.array([Waste.of(batch, has_decoder) for batch in batches])
    total = Waste(*each.sum(0).tolist())
    shares = each[:, 1] / each[:, 0].clip(1)
    return batches[abs(shares - total.padding / max(total.positions, 1)).argmin()], total


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _call(trainer: Trainer, together: float, alone: dict[str, float]) -> str:
    """A second call of `attach` replaces the first one's arguments, so this repeats them."""
    budget = getattr(getattr(trainer, "_fastcollate", None), "budget", None)
    arguments = [f"{k}={v}" for k, v in (vars(budget) if budget else {}).items() if v is not None]
    best = max(alone, key=alone.__getitem__)
    # A method that is asked for by name is used however little it is expected to save.
    if alone[best] >= (1.15 * together if together >= LEAST_GAIN else LEAST_GAIN):
        arguments.append(f'compact="{best}"')
    elif together >= LEAST_GAIN or not has_replacement(trainer.data_collator):
        arguments.append("compact=True")
    return f"fastcollate.attach({', '.join(['trainer', *arguments])})"
