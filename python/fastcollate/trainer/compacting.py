"""The methods by which a trainer compacts its batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.compaction.compactor import Compactor
from fastcollate.compaction.dry_run import needs_one_part
from fastcollate.compaction.options import Caller, CompactOptions, Unsupported
from fastcollate.compaction.readers import Readings, refuse_gradient
from fastcollate.compaction.report import Log, Report
from fastcollate.protocols import Columns
from fastcollate.trainer.budget import ranks_share_batches
from fastcollate.trainer.versions import stock_class

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

# We have read these losses. They use nothing but what the model computes from the labels.
_SUMS_OVER_ROWS = {"Trainer", "Seq2SeqTrainer", "SFTTrainer"}
_KNOWN_LOSSES = _SUMS_OVER_ROWS | {"DPOTrainer", "KTOTrainer", "RewardTrainer"}


@dataclass
class Compaction:
    """What a trainer keeps from step to step."""

    options: CompactOptions
    readings: Readings = field(default_factory=Readings)
    logs: defaultdict[str, Log] = field(default_factory=lambda: defaultdict(Log))
    # For each backward pass since the optimizer's last step: whether it reached skipped padding.
    padding_reads: list[Tensor] = field(default_factory=list)
    # Of the training step that is under way.
    step: tuple[Caller, Report] | None = None

    @contextmanager
    def active(
        self, trainer: Trainer, model: Module, caller: Caller, report: Report
    ) -> Iterator[None]:
        """`model` is the one that is trained, in its wrappers. A reference is compacted too."""
        with ExitStack() as scope:
            if obstacle := _obstacle(trainer):
                report.refuse(self.options.methods, Unsupported(obstacle))
            for one in () if obstacle else (model, getattr(trainer, "ref_model", None)):
                if isinstance(one, Module):
                    compactor = Compactor(
                        one, self.options, caller, report, self.readings, self.padding_reads.append
                    )
                    scope.enter_context(compactor.active())
            yield
        self.readings.end_step()

    def refuse_padding_reads(self) -> None:
        """One read from the device serves all of a step's batches."""
        reads, self.padding_reads = self.padding_reads, []
        if reads:
            refuse_gradient(torch.stack([one.to(reads[0].device) for one in reads]).any())


class Compacting(Trainer):  # type: ignore[misc]
    _compaction: Compaction

    def training_step(self, model: Module, inputs: Columns, *args: Any, **kwargs: Any) -> Any:
        own, report = self._compaction, Report()
        own.step = training_caller(self, model), report
        try:
            loss = super().training_step(model, inputs, *args, **kwargs)
        finally:
            own.step = None
        own.logs["training"].write(report, "In training")
        if self.accelerator.sync_gradients:
            own.refuse_padding_reads()
        return loss

    def compute_loss(self, model: Module, inputs: Columns, *args: Any, **kwargs: Any) -> Any:
        if self._compaction.step is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        caller, report = self._compaction.step
        caller = replace(caller, labels=inputs.get("labels"))
        if args[0] if args else kwargs.get("return_outputs"):  # From a user's `training_step`.
            caller = replace(caller, reads_only_loss=False, has_own_loss=True, sums_over_rows=False)
        with self._compaction.active(self, model, caller, report):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: Module, inputs: Columns, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(self.args, "predict_with_generate", False) and not prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        own, report = self._compaction, Report()
        caller = Caller(
            reads_only_loss=bool(prediction_loss_only),
            returns_predictions=not prediction_loss_only,
            has_own_loss=not _is_among(_KNOWN_LOSSES, self, "prediction_step"),
            labels=inputs.get("labels"),
        )
        with own.active(self, model, caller, report):
            result = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        own.logs["evaluation"].write(report, "In evaluation")
        return result


def training_caller(trainer: Trainer, model: Module) -> Caller:
    return Caller(
        reads_only_loss=True,
        has_own_loss=not _is_among(_KNOWN_LOSSES, trainer),
        is_training=True,
        sums_over_rows=_is_among(_SUMS_OVER_ROWS, trainer),
        needs_one_part=needs_one_part(model),
    )


def _is_among(names: set[str], trainer: Trainer, *more_methods: str) -> bool:
    """Whether the loss is computed by one of these classes of transformers and trl alone."""
    kind = stock_class(trainer)
    methods = (
        getattr(kind, name, None) for name in ("compute_loss", "_compute_loss", *more_methods)
    )
    return trainer.compute_loss_func is None and all(
        method.__module__.startswith(("transformers.", "trl.trainer."))
        and method.__qualname__.partition(".")[0] in names
        for method in methods
        if method is not None
    )


def _obstacle(trainer: Trainer) -> str | None:
    if trainer.args.device.type == "xla":
        return "XLA would compile the model again for each shape"
    if ranks_share_batches(trainer):
        return "tensor, context and sequence parallelism are unsupported"
    return None
