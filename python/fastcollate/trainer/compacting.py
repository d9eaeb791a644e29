"""The methods by which a trainer compacts its batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.base import private_api
from fastcollate.base.private_api import Stock
from fastcollate.base.protocols import Columns
from fastcollate.model.compaction.compact_options import Caller, CompactOptions, Unsupported
from fastcollate.model.compaction.compact_report import CompactReport, Log
from fastcollate.model.compaction.compactor import Compactor
from fastcollate.model.compaction.readers import Readings, refuse_gradient
from fastcollate.trainer import known_trainers, regrouping

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


@dataclass
class Compaction:
    """What a trainer keeps from step to step."""

    options: CompactOptions
    readings: Readings = field(default_factory=Readings)
    logs: defaultdict[str, Log] = field(default_factory=lambda: defaultdict(Log))
    # For each backward pass since the optimizer's last step: whether it reached skipped padding.
    padding_reads: list[Tensor] = field(default_factory=list)
    # Of the training or evaluation step that is under way.
    step: tuple[Caller, CompactReport] | None = None
    # Whether the model has turned out not to share prefixes.
    shares_nothing: bool = False

    @contextmanager
    def stepping(self, trainer: Trainer, caller: Caller) -> Iterator[CompactReport]:
        self.step = _, report = caller, CompactReport()
        if why := known_trainers.obstacle(trainer):
            report.refuse(self.options.methods, Unsupported(why))
        try:
            yield report
        finally:
            self.step = None
        if not (report.used or report.reasons) and caller.is_training:
            why = "the trainer calls the model outside compute_loss"
            report.refuse(self.options.methods, Unsupported(why))
        during = "In training" if caller.is_training else "In evaluation"
        self.logs[during].write(report, during)
        self.shares_nothing |= caller.is_training and "prefix" in report.ruled_out

    @contextmanager
    def active(
        self, trainer: Trainer, model: Module, caller: Caller, report: CompactReport
    ) -> Iterator[None]:
        """`model` is the one that is trained, in its wrappers. A reference is compacted too."""
        found = (
            () if known_trainers.obstacle(trainer) else (getattr(trainer, "ref_model", None), model)
        )
        with ExitStack() as scope:
            for one in dict.fromkeys(one for one in found if isinstance(one, Module)):
                compactor = Compactor(
                    one, self.options, caller, report, self.readings, self.padding_reads.append
                )
                scope.enter_context(compactor.active())
            yield
        self.readings.end_step()

    @contextmanager
    def through_backward(
        self, trainer: Trainer, model: Module, caller: Caller, report: CompactReport
    ) -> Iterator[None]:
        """sentence-transformers' cached losses call the model again in the backward pass.

        That call must be compacted as the first was, or its dropout would differ. On a GPU it would
        be made from another thread.
        """
        with ExitStack() as scope:
            if known_trainers.is_stock_retrieval(trainer, model):
                scope.enter_context(torch.autograd.set_multithreading_enabled(False))
                scope.enter_context(self.active(trainer, model, caller, report))
            yield

    def refuse_padding_reads(self) -> None:
        """One read from the device serves all of a step's batches."""
        reads = [one.to(self.padding_reads[0].device) for one in self.padding_reads]
        self.padding_reads.clear()
        if reads:
            refuse_gradient(torch.stack(reads).any())


def _labels(inputs: object) -> object:
    """A trainer that generates is given a list of prompts."""
    return inputs.get("labels") if isinstance(inputs, Mapping) else None


class _Stepping(Trainer):  # type: ignore[misc]
    _compaction: Compaction

    def training_step(self, model: Module, *args: Any, **kwargs: Any) -> Any:
        own, caller = self._compaction, known_trainers.caller_of(self, model, is_training=True)
        with (
            own.stepping(self, caller) as report,
            own.through_backward(self, model, caller, report),
        ):
            loss = super().training_step(model, *args, **kwargs)
        if self.accelerator.sync_gradients:
            own.refuse_padding_reads()
        return loss


class Compacting(_Stepping):
    """For a trainer whose `compute_loss` calls the model."""

    def compute_loss(self, model: Module, inputs: Columns, *args: Any, **kwargs: Any) -> Any:
        own = self._compaction
        if own.step is None or not own.step[0].is_training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        caller, report = own.step
        caller = replace(caller, labels=_labels(inputs))
        if args[0] if args else kwargs.get("return_outputs"):  # From a user's `training_step`.
            caller = replace(caller, reads_only_loss=False, has_own_loss=True, sums_over_rows=False)
        with own.active(self, model, caller, report):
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


class CompactingOnline(_Stepping):
    """For GRPO and RLOO. Their scoring passes go through one method, and generation does not."""

    # The optimizer's step, how many of its micro-batches have been given, and the next ones.
    _regrouping: tuple[object, int, list[Columns]] = (None, 0, [])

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
        inputs, own = stock(*args, **kwargs), self._compaction
        if own.step is None or not own.step[0].is_training:
            return inputs
        update = id(self.state), self.state.global_step
        known, given, waiting = self._regrouping
        if known != update:
            given, waiting = 0, []
        if not waiting:
            may_share = "prefix" in own.options.methods and not own.shares_nothing
            if not may_share or regrouping.obstacle(self):
                return inputs
            start = private_api.MICRO_STEP.of(self) % self.args.steps_per_generation
            left = self.current_gradient_accumulation_steps - given
            batches = private_api.BUFFERED_INPUTS.of(self)[start : start + left]
            waiting = regrouping.regrouped(batches, self.pad_to_multiple_of)
        self._regrouping = update, given + 1, waiting[1:]
        return waiting[0]
