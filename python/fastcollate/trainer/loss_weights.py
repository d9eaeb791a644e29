"""Weights the losses of batches that differ in size, and gathers their tensors across ranks.

A model's loss is a batch's mean, so a row among few would count for more than a row among many.
The trainer's remedy, `num_items_in_batch`, is taken by some models and ignored by others, and
evens out one step only. So it is withheld, and each mean is multiplied by its batch's weight.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import Trainer

from fastcollate.base.protocols import Column, Columns
from fastcollate.model.causality import shifts_labels
from fastcollate.trainer.versions import transformers_version


def of(trainer: Trainer, batches: list[Columns], mean_rows: float | None) -> list[Tensor]:
    """The loss weight of each batch in an optimizer step.

    The list is empty if the trainer's sampler made the batches, or the user supplies the loss.
    """
    is_users = trainer.compute_loss_func or getattr(trainer, "loss_is_scaled_for_ga", None)
    if mean_rows is None or is_users or not batches:
        return []
    # Before transformers 4.56, an epoch's short last step is divided by the length of a full one.
    steps = trainer.args.gradient_accumulation_steps
    scale = 1 if transformers_version() >= (4, 56) else steps / len(batches)
    labels: Tensor = batches[0].get("labels")
    # All ranks must take the same branch here, so the test can't depend on a batch's width.
    if not torch.is_tensor(labels) or labels.ndim < 2 or labels.is_floating_point():
        rows = torch.tensor([_rows(batch) for batch in batches], device=trainer.args.device)
        return list(scale * rows / mean_rows)
    start = 1 if shifts_labels(trainer.model) else 0
    targets = (batch.get("shift_labels", batch["labels"][:, start:]) for batch in batches)
    counts = torch.stack([(target != -100).sum() for target in targets])
    counts = counts.to(trainer.args.device, torch.float32)
    mean = counts.mean()
    if trainer.args.average_tokens_across_devices:
        mean = trainer.accelerator.reduce(mean, "mean")
    return list(scale * counts / mean.clamp(min=1e-9))


def apply(result: Tensor | tuple[Tensor, ...], weight: Tensor) -> Tensor | tuple[Tensor, ...]:
    """Multiplies the loss in `compute_loss`'s result by `weight`."""
    loss, *rest = result if isinstance(result, tuple) else (result,)
    weight = weight.to(loss.device)
    # The mean over no labels is NaN.
    loss = torch.where(weight > 0, loss * weight, 0.0)
    return (loss, *rest) if rest else loss


def _rows(batch: Columns) -> int:
    return len(next(filter(torch.is_tensor, [batch.get("labels"), *batch.values()])))


@contextmanager
def gathering_unevenly(accelerator: Accelerator) -> Iterator[None]:
    """Within the block, `accelerator.gather` takes tensors whose length differs between ranks."""
    gather = accelerator.gather

    def uneven(tensor: Column) -> Column:
        if not torch.is_tensor(tensor) or tensor.ndim == 0:
            return gather(tensor)
        counts = gather(torch.tensor([len(tensor)], device=tensor.device))
        most = int(counts.max())
        padded = torch.cat(
            [tensor.detach(), tensor.new_zeros(most - len(tensor), *tensor.shape[1:])]
        )
        return gather(padded)[
            (torch.arange(most, device=tensor.device) < counts[:, None]).flatten()
        ]

    accelerator.gather = uneven
    try:
        yield
    finally:
        del accelerator.gather
