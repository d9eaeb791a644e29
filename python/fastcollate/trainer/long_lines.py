"""Warns of packs so long that their attention costs more than the padding that they save."""

from __future__ import annotations

import warnings

import numpy as np
from numpy.typing import NDArray
from torch.nn import Module
from transformers import Trainer

from fastcollate.compaction.model_info import RootInfo
from fastcollate.leaks import models

# Within this, the estimate can't tell.
_MARGIN = 1.15
# What the mask and the softmax cost for each head, query and key, in multiply-adds. They are from
# a fit to three models' times on a CPU, where dropout stops the two from being fused.
_SCORE, _UNFUSED_SCORE = 80, 250
_DROPOUTS = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop", "dropout_rate")


def warn_if_slower(trainer: Trainer, lengths: NDArray[np.int64], width: int) -> None:
    """`lengths` are the rows', and `width` is that of a line of packs."""
    found = RootInfo.of(trainer.model).models
    if not found or not lengths.any() or models.uses_flash(trainer.model):
        return
    stack = trainer.model.get_submodule(found[0].name).get_submodule(found[0].stacks[0].name)
    pair, size = _price_of_a_pair(stack), trainer.args.per_device_train_batch_size
    sample = np.random.default_rng(0).choice(lengths, (256, size))
    widths = sample.max(1).astype(float)
    # For each token. Packs may save calls of the model too, but so would a larger batch size.
    padded = (size * widths * (1 + pair * widths)).sum() / max(sample.sum(), 1)
    packed = 1 + pair * width
    if packed > _MARGIN * padded:
        warnings.warn(
            f"without flash attention, every token of a line of {width} attends to all of it, so "
            f"these packs will train about {packed / padded:.1f} times slower than padded batches; "
            f"pack to {lengths.max()} or a little more, or pass compact=True in "
            "place of pack",
            stacklevel=5,
        )


def _price_of_a_pair(stack: Module) -> float:
    """Of one query and key, as a share of what the linear maps cost for one token."""
    config = stack.config
    features, heads = (
        getattr(config, "hidden_size", 768),
        getattr(config, "num_attention_heads", 12),
    )
    has_dropout = any(getattr(config, name, None) for name in _DROPOUTS)
    is_unfused = config._attn_implementation == "eager" or (
        has_dropout and stack.device.type == "cpu"
    )
    return float(
        (2 * features + heads * (_UNFUSED_SCORE if is_unfused else _SCORE)) / (12 * features**2)
    )
