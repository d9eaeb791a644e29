"""Measures what `compact` would do for a trainer, on a copy of it."""

from __future__ import annotations

import statistics
import time
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import Module
from tqdm.auto import tqdm
from transformers import Trainer

from fastcollate.base import private_api
from fastcollate.base.protocols import Columns
from fastcollate.inspection.sequences import Totals
from fastcollate.model import properties
from fastcollate.model.compaction.compact_options import LAYER_METHODS, METHODS, CompactOptions
from fastcollate.model.compaction.compact_report import CompactReport
from fastcollate.model.compare import overall_difference
from fastcollate.model.dry_run import dry_run, keeping_generators
from fastcollate.trainer import known_trainers, regrouping
from fastcollate.trainer.known_trainers import is_online
from fastcollate.trainer.profiling import notes
from fastcollate.trainer.profiling.data_figures import described_sample, typical_batch
from fastcollate.trainer.profiling.measured_step import MeasuredStep, fetch, generate
from fastcollate.trainer.profiling.notes import equal_budget
from fastcollate.trainer.profiling.profile_report import LEAST_GAIN, MethodProfile, Profile
from fastcollate.trainer.replacement import has_replacement

_BATCHES = 16
# Quick steps are timed again until these seconds or rounds are spent, and the best time counts.
_SECONDS, _MOST_ROUNDS = 3.0, 5
# The gradients of about this many weights, spread over the model, are compared, and at most this
# many elements of each.
_WEIGHTS, _ELEMENTS = 16, 2**18


def measure(trainer: Trainer) -> Profile:
    found = (
        trainer.model,
        getattr(trainer, "ref_model", None),
        *known_trainers.loss_modules(trainer),
    )
    all_models = [trainer.accelerator.unwrap_model(one) for one in found if isinstance(one, Module)]
    if (
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or properties.is_sharded(all_models[0])
    ):
        raise ValueError(
            "a sharded model can't run before training; profile it in one process, without "
            "DeepSpeed or FSDP"
        )
    # A trl trainer that overrides these methods generates its batches, and may call a reward
    # function as it does.
    is_plain = known_trainers.is_defined_by(
        known_trainers.KNOWN, trainer, private_api.PREPARE_INPUTS.name, "training_step"
    )
    if not is_plain and (why := known_trainers.unsupported_trainer(trainer)):
        raise ValueError(f"{why}; compact leaves its batches as they are")
    args = trainer.args
    checkpoints = getattr(args, "activation_checkpointing", args.gradient_checkpointing)
    with ExitStack() as scope:
        progress = scope.enter_context(
            tqdm(desc="Profiling", disable=args.disable_tqdm, leave=False)
        )
        scope.enter_context(
            dry_run(all_models, keeps_dropout=True, keeps_hooks=True, adds_checkpoints=checkpoints)
        )
        return _Profiler(trainer, all_models, progress).profile()


class _Profiler:
    def __init__(self, trainer: Trainer, all_models: list[Module], progress: tqdm) -> None:
        self._trainer, self._models, self._progress = trainer, all_models, progress
        self._step = MeasuredStep(trainer, all_models[0])
        liger, has_fused_loss = notes.liger(trainer)
        self._notes = [liger]
        self._choices = {"plain": CompactOptions(frozenset())}
        self._choices |= {one: CompactOptions(frozenset([one]), is_forced=True) for one in METHODS}
        self._choices["together"] = CompactOptions()
        self._problems: dict[str, str] = {}
        if has_fused_loss:
            self._problems["sparse"] = "Liger's fused loss will not build the logits either"
            self._choices["together"] = CompactOptions(LAYER_METHODS)
            del self._choices["sparse"]
        progress.total = 2 * len(self._choices) + 1

    def profile(self) -> Profile:
        trainer = self._trainer
        batches, waits = fetch(trainer, 1 if is_online(trainer) else _BATCHES)
        if is_online(trainer):
            (batch, regrouped), totals = self._generated(batches[0]), Totals()
        else:
            config = getattr(self._models[0], "config", None)
            has_decoder = bool(getattr(config, "is_encoder_decoder", False))
            batch, totals = typical_batch(batches, has_decoder)
            regrouped = batch
        self._progress.update()
        self._models[0].train()
        with dry_run(self._models, keeps_hooks=True):
            differences, report = self._compare_gradients(batch)
        times = self._time(batch, regrouped, ["plain", *differences])
        plain = times["plain"]
        ways = {
            str(method): MethodProfile(plain / times[method], differences[method])
            if method in times
            else MethodProfile(problem=self._problems[method])
            for method in METHODS
        }
        if not is_online(trainer):
            together = self._choices["together"]
            self._notes.append(notes.larger_batch(self._step, batch, min(times.values()), together))
            if report.used.keys().isdisjoint(LAYER_METHODS):
                self._notes.append(notes.padded_rows(self._step, batches))
        # The first wait includes starting up, and the last may be none: accelerate reads ahead.
        fetching = statistics.mean(waits[1:-1] or waits)
        if trainer.args.dataloader_num_workers:  # They fetch while the model works.
            fetching = max(fetching - plain, 0.0)
        speedup = plain / times.get("together", plain)
        # A trainer that tokenizes or generates in its step has no padding in its batches.
        padding = totals.padding if totals.positions else report.padding / max(report.positions, 1)
        return Profile(
            seconds=plain,
            fetching=fetching / (fetching + plain),
            padding=padding,
            unlabelled=None if totals.labelled_share is None else 1 - totals.labelled_share,
            ways=ways,
            speedup=speedup,
            max_tokens=equal_budget(trainer),
            call=_call(
                trainer, speedup, {name: method.speedup or 0 for name, method in ways.items()}
            ),
            notes=tuple(filter(None, self._notes)),
            data=None if is_online(trainer) else described_sample(trainer),
        )

    def _generated(self, prompts: object) -> tuple[Columns, Columns]:
        start = time.perf_counter()
        batches = generate(self._trainer, prompts)
        seconds, steps = time.perf_counter() - start, self._trainer.args.steps_per_generation
        self._notes.append(
            f"These figures are the update's. Generating and scoring the answers of {steps} "
            f"batches took {seconds:.3g} s more, and compact leaves generation alone."
        )
        if why := regrouping.obstacle(self._trainer):
            self._notes.append(f"The answers to one prompt stay in different batches, since {why}.")
        return batches

    def _compare_gradients(self, batch: Columns) -> tuple[dict[str, float], CompactReport]:
        """How far the gradient differs for each choice that skips work, and the last report."""
        step, weights, differences = self._step, _some_weights(self._models[0]), {}
        for choice, options in self._choices.items():
            for _ in range(2):
                with keeping_generators(step.trainer.args.device):
                    gradients, report = step.run(batch, options)
                # The first run may be left uncompacted, to see which outputs the loss uses.
                if not step.on_any_rank(report.is_provisional):
                    break
            found = (gradients.get(id(one), torch.zeros_like(one)) for one in weights)
            sample = torch.cat([one.flatten()[:_ELEMENTS].float().cpu() for one in found])
            del gradients
            if choice == "plain":
                plain = sample
            elif step.on_any_rank(bool(report.used)):
                differences[choice] = overall_difference(sample, plain)
            why = known_trainers.obstacle(step.trainer) or "the loss does not call the model"
            self._problems[choice] = next(iter(report.reasons.values()), why)
            self._progress.update()
        return differences, report

    def _time(self, batch: Columns, regrouped: Columns, choices: list[str]) -> dict[str, float]:
        times, progress = dict.fromkeys(choices, float("inf")), self._progress
        progress.total, begun = progress.n + len(choices), time.perf_counter()
        for _ in range(_MOST_ROUNDS):
            for choice in choices:
                options = self._choices[choice]
                seconds = self._step.seconds(
                    regrouped if "prefix" in options.methods else batch, options
                )
                times[choice] = min(times[choice], seconds)
                progress.update(progress.n < progress.total)
            if self._step.on_any_rank(time.perf_counter() - begun > _SECONDS):
                break
        return times


def _some_weights(model: Module) -> list[Tensor]:
    """A sample of the trained weights, for comparing gradients.

    It takes matrices if there are any, but no embeddings, whose gradients are large and mostly
    zero.
    """
    tables = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding)}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    found = [one for one in trained if one.ndim > 1 and id(one) not in tables] or trained
    # An odd step, since LoRA's matrices alternate, and at first one of each two has no gradient.
    return found[:: len(found) // _WEIGHTS | 1]


def _call(trainer: Trainer, together: float, alone: dict[str, float]) -> str:
    """The call of `attach` to recommend.

    It repeats any budget, since a second call of `attach` replaces the first one's arguments.
    """
    budget = getattr(getattr(trainer, "_fastcollate", None), "budget", None)
    arguments = [f"{k}={v}" for k, v in (vars(budget) if budget else {}).items() if v is not None]
    best = max(alone, key=alone.__getitem__)
    # A method that is asked for by name is used however little it is expected to save.
    if alone[best] >= (1.15 * together if together >= LEAST_GAIN else LEAST_GAIN):
        arguments.append(f'compact="{best}"')
    elif together >= LEAST_GAIN or not has_replacement(trainer.data_collator):
        arguments.append("compact=True")
    return f"fastcollate.attach({', '.join(['trainer', *arguments])})"
