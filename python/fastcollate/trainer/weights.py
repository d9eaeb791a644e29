"""Weighs the losses of batches that differ in size.

A model's loss is a batch's mean, so a row among few would count for more than a row among many.
The trainer's remedy, `num_items_in_batch`, is taken by some models and ignored by others, and
evens out one step only. So it is withheld, and each mean is multiplied by its batch's weight.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_CAUSAL = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def of(trainer: Any, batches: list[Any], mean_rows: float | None) -> list[Any]:
    """The weights of a step's batches. There are none for the trainer's own, or a user's loss."""
    is_users = trainer.compute_loss_func or getattr(trainer, "loss_is_scaled_for_ga", None)
    if mean_rows is None or is_users or not batches:
        return []
    labels = batches[0].get("labels")
    # This must come out the same on all ranks, so it can't depend on a width.
    if not torch.is_tensor(labels) or labels.ndim < 2 or labels.is_floating_point():
        rows = torch.tensor([_rows(batch) for batch in batches], device=trainer.args.device)
        return list(rows / mean_rows)
    start = 1 if _shifts_labels(trainer) else 0
    counts = torch.stack([(batch["labels"][:, start:] != -100).sum() for batch in batches])
    counts = counts.to(trainer.args.device, torch.float32)
    mean = counts.mean()
    if trainer.args.average_tokens_across_devices:
        mean = trainer.accelerator.reduce(mean, "mean")
    return list(counts / mean.clamp(min=1e-9))


def apply(result: Any, weight: Any) -> Any:
    """Weighs what `compute_loss` returned."""
    loss, *rest = result if isinstance(result, tuple) else (result,)
    weight = weight.to(loss.device)
    # The mean over no labels is NaN.
    loss = torch.where(weight > 0, loss * weight, 0.0)
    return (loss, *rest) if rest else loss


def _rows(batch: Any) -> int:
    return len(next(filter(torch.is_tensor, [batch.get("labels"), *batch.values()])))


def _shifts_labels(trainer: Any) -> bool:
    """Whether a line's first label is never predicted, as in causal models."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if hasattr(model, "get_base_model"):  # An adapter of peft's.
        model = model.get_base_model()
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    names = [kind.__name__ for kind in type(model).__mro__]
    return any(name in _CAUSAL or name.endswith("ForCausalLM") for name in names)
