"""Measures what `compact` would do for a trainer, on a copy of it."""

from __future__ import annotations

import copy
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import Trainer

from fastcollate.compaction.batches import Waste, on_device
from fastcollate.compaction.proof import Proof
from fastcollate.compaction.rehearsal import rehearsing
from fastcollate.compaction.trial import Run
from fastcollate.compaction.ways import WAYS, Choice, Usage
from fastcollate.leaks import models
from fastcollate.protocols import Columns
from fastcollate.trainer.compacting import Compaction, loss_of, models_of, stand_in
from fastcollate.trainer.equal_budget import equal_budget
from fastcollate.trainer.replacement import has_replacement
from fastcollate.trainer.report import LEAST_GAIN, Profile, WayProfile

_BATCHES = 16
# Quick steps are timed again until this is spent, and the best time counts.
_SECONDS, _MOST_ROUNDS = 3.0, 5


def measure(trainer: Trainer) -> Profile:
    all_models, args = models_of(trainer), trainer.args
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or models.is_sharded(all_models[0]):
        raise ValueError(
            "a sharded model can't run before training; profile it in one process, without "
            "DeepSpeed or FSDP"
        )
    with ExitStack() as scope:
        progress = tqdm(
            desc="Profiling", total=len(WAYS) + 4, disable=args.disable_tqdm, leave=False
        )
        scope.enter_context(progress)
        checkpoints = getattr(args, "activation_checkpointing", args.gradient_checkpointing)
        scope.enter_context(rehearsing(all_models, has_dropout=True, adds_checkpoints=checkpoints))
        proof = Compaction(Choice()).proof(trainer, is_training=True)
        batches, fetching = _fetch(trainer)
        batch, waste = _typical(batches, proof.anatomies[0].is_encoder_decoder)
        batch, budget = trainer._prepare_inputs(batch), equal_budget(trainer)
        progress.update()

        _, items = Trainer.get_batch_samples(trainer, iter([batch]), 1, args.device)
        loss = loss_of(trainer, proof, all_models[0], items)

        def run(rows: Columns, choice: Choice, usage: Usage) -> list[torch.Tensor]:
            # Before training, the model does not have its autocast yet.
            with trainer.accelerator.autocast():
                return loss(rows, choice, usage)

        proof.check(all_models, batch, run)
        progress.update()
        times = _time_ways(trainer, proof, run, batch, progress)

    plain, ways = times["plain"], {}
    for way in WAYS:
        if way in times:
            ways[str(way)] = WayProfile(plain / times[way], proof.passed[way])
        else:
            ways[way] = WayProfile(problem=proof.refused.get(way, "nothing for it to remove"))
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
            batches.append(on_device(batch, "cpu"))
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


def _time_ways(
    trainer: Trainer, proof: Proof, run: Run, batch: Columns, progress: tqdm
) -> dict[str, float]:
    """Of the plain batch, and of each choice that changes it."""
    all_models, device = models_of(trainer), trainer.args.device
    weights = [weight for weight in all_models[0].parameters() if weight.requires_grad]
    choices = {"plain": Choice(frozenset()), "together": proof.choice}
    choices |= {
        way: replace(proof.choice, ways=frozenset([way]), is_forced=True) for way in proof.passed
    }
    progress.total = len(choices) + 2
    times: dict[str, float] = {}
    begun = time.perf_counter()
    for _ in range(_MOST_ROUNDS):
        for name, choice in choices.items():
            usage, start = Usage(), _now(device)
            torch.autograd.grad(run(dict(batch), choice, usage)[0], weights, allow_unused=True)
            if usage.done or name == "plain":
                times[name] = min(times.get(name, float("inf")), _now(device) - start)
            progress.update(progress.n < progress.total)
        # A loss may gather from all ranks, so they must stop together.
        is_spent = torch.tensor(float(time.perf_counter() - begun > _SECONDS), device=device)
        if trainer.accelerator.reduce(is_spent) > 0:
            break
    return times


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _call(trainer: Trainer, together: float, alone: dict[str, float]) -> str:
    """A second call of `attach` replaces the first one's arguments, so this repeats them."""
    budget = getattr(getattr(trainer, "_fastcollate", None), "budget", None)
    arguments = [f"{k}={v}" for k, v in (vars(budget) if budget else {}).items() if v is not None]
    best = max(alone, key=alone.__getitem__)
    # As on a GPU, where the cost model is cautious.
    if alone[best] >= (1.15 * together if together >= LEAST_GAIN else LEAST_GAIN):
        arguments.append(f'compact="{best}"')
    elif together >= LEAST_GAIN or not has_replacement(trainer.data_collator):
        arguments.append("compact=True")
    return f"fastcollate.attach({', '.join(['trainer', *arguments])})"
