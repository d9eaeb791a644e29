"""The trainer mixins that implement `compact`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.base import private_api
from fastcollate.base.private_api import Stock
from fastcollate.base.protocols import Columns
from fastcollate.model.compaction.compact_options import Caller, CompactOptions, Unsupported
from fastcollate.model.compaction.compact_report import CompactReport, Log
from fastcollate.model.compaction.compactor import Compactor
from fastcollate.model.compaction.readers import OutputUsage, refuse_gradient
from fastcollate.trainer import known_trainers, regrouping

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


class _Step(NamedTuple):
    caller: Caller
    report: CompactReport


class _Regrouping(NamedTuple):
    # Identifies the optimizer step.
    update: object = None
    # How many of its micro-batches have been given out, and the regrouped ones that come next.
    given: int = 0
    waiting: Sequence[Columns] = ()


@dataclass
class CompactState:
    """What a trainer keeps from step to step."""

    options: CompactOptions
    output_usage: OutputUsage = field(default_factory=OutputUsage)
    logs: defaultdict[str, Log] = field(default_factory=lambda: defaultdict(Log))
    # For each backward pass since the optimizer's last step: whether it reached skipped padding.
    padding_got_gradient: list[Tensor] = field(default_factory=list)
    # The current training or evaluation step; `None` between steps.
    step: _Step | None = None
    # Whether the model has turned out not to share prefixes.
    cannot_share_prefixes: bool = False

    @contextmanager
    def stepping(self, trainer: Trainer, caller: Caller) -> Iterator[CompactReport]:
        self.step = _Step(caller, report := CompactReport())
        if why := known_trainers.obstacle(trainer):
            report.record_skipped(self.options.methods, Unsupported(why))
        try:
            yield report
        finally:
            self.step = None
        if not (report.used or report.reasons) and caller.is_training:
            why = "the trainer calls the model outside compute_loss"
            report.record_skipped(self.options.methods, Unsupported(why))
        during = "In training" if caller.is_training else "In evaluation"
        self.logs[during].write(report, during)
        self.cannot_share_prefixes |= caller.is_training and "prefix" in report.ruled_out

    @contextmanager
    def active(
        self, trainer: Trainer, model: Module, caller: Caller, report: CompactReport
    ) -> Iterator[None]:
        """Compacts the calls of `model`, which may be wrapped, and of any `ref_model`."""
        found = (
            () if known_trainers.obstacle(trainer) else (getattr(trainer, "ref_model", None), model)
        )
        with ExitStack() as scope:
            for one in dict.fromkeys(one for one in found if isinstance(one, Module)):
                compactor = Compactor(
                    one,
                    self.options,
                    caller,
                    report,
                    self.output_usage,
                    self.padding_got_gradient.append,
                )
                scope.enter_context(compactor.active())
            yield
        self.output_usage.end_step()

    @contextmanager
    def through_backward(
        self, trainer: Trainer, model: Module, caller: Caller, report: CompactReport
    ) -> Iterator[None]:
        """Keeps compacting through the backward pass, for sentence-transformers' trainers.

        Their cached losses call the model again in the backward pass. That call must be compacted
        as the first was, or its dropout would differ. Autograd would make it from another thread on
        a GPU, so its multithreading is turned off.
        """
        with ExitStack() as scope:
            if known_trainers.is_stock_retrieval(trainer, model):
                scope.enter_context(torch.autograd.set_multithreading_enabled(False))
                scope.enter_context(self.active(trainer, model, caller, report))
            yield

    def raise_if_padding_got_gradient(self) -> None:
        """Raises if a gradient reached skipped padding since the last optimizer step.

        Checking once in an optimizer step avoids waiting for the device in each batch.
        """
        reads = [one.to(self.padding_got_gradient[0].device) for one in self.padding_got_gradient]
        self.padding_got_gradient.clear()
        if reads:
            refuse_gradient(torch.stack(reads).any())


def _labels(inputs: object) -> object:
    """The labels, or `None` for the list of prompts that GRPO and RLOO are given."""
    return inputs.get("labels") if isinstance(inputs, Mapping) else None


class _TrainingStepMixin(Trainer):  # type: ignore[misc]
    _compaction: CompactState

    def training_step(self, model: Module, *args: Any, **kwargs: Any) -> Any:
        state, caller = self._compaction, known_trainers.caller_of(self, model, is_training=True)
        with (
            state.stepping(self, caller) as report,
            state.through_backward(self, model, caller, report),
        ):
            loss = super().training_step(model, *args, **kwargs)
        if self.accelerator.sync_gradients:
            state.raise_if_padding_got_gradient()
        return loss


class CompactMixin(_TrainingStepMixin):
    """Compacts the forward passes of a trainer whose `compute_loss` calls the model."""

    def compute_loss(self, model: Module, inputs: Columns, *args: Any, **kwargs: Any) -> Any:
        state = self._compaction
        if state.step is None or not state.step.caller.is_training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        caller, report = state.step
        caller = replace(caller, labels=_labels(inputs))
        if args[0] if args else kwargs.get("return_outputs"):  # From a user's `training_step`.
            caller = replace(caller, reads_only_loss=False, has_own_loss=True, sums_over_rows=False)
        with state.active(self, model, caller, report):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: Module, inputs: Columns, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(self.args, "predict_with_generate", False) and not prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        caller = replace(
            known_trainers.caller_of(self, model, is_training=False),
            reads_only_loss=bool(prediction_loss_only),
            returns_predictions=not prediction_loss_only,
            labels=_labels(inputs),
        )
        with (
            self._compaction.stepping(self, caller) as report,
            self._compaction.active(self, model, caller, report),
        ):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)


class OnlineCompactMixin(_TrainingStepMixin):
    """Compacts GRPO's and RLOO's scoring passes, which share one method, but not generation."""

    _regrouping = _Regrouping()

    @private_api.LOG_PROBABILITIES.override
    def _scoring_compacted(self, stock: Stock, model: Module, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as scope:
            if step := self._compaction.step:
                scope.enter_context(self._compaction.active(self, model, *step))
            return stock(model, *args, **kwargs)

    def prediction_step(self, model: Module, *args: Any, **kwargs: Any) -> Any:
        with self._compaction.stepping(
            self, known_trainers.caller_of(self, model, is_training=False)
        ):
            return super().prediction_step(model, *args, **kwargs)

    @private_api.PREPARE_INPUTS.override
    def _regrouping_by_prompt(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        inputs, state = stock(*args, **kwargs), self._compaction
        if state.step is None or not state.step.caller.is_training:
            return inputs
        update = id(self.state), self.state.global_step
        _, given, waiting = self._regrouping if self._regrouping.update == update else _Regrouping()
        if not waiting:
            may_share = "prefix" in state.options.methods and not state.cannot_share_prefixes
            if not may_share or regrouping.obstacle(self):
                return inputs
            start = private_api.MICRO_STEP.of(self) % self.args.steps_per_generation
            left = self.current_gradient_accumulation_steps - given
            batches = private_api.BUFFERED_INPUTS.of(self)[start : start + left]
            waiting = regrouping.regrouped(batches, self.pad_to_multiple_of)
        self._regrouping = _Regrouping(update, given + 1, waiting[1:])
        return waiting[0]
