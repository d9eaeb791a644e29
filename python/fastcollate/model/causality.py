"""Whether a model is causal, and whether its loss shifts the labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.model.compare import overall_difference
from fastcollate.model.properties import unwrapped


def is_causal(stack: Module, model: Module) -> bool:
    """Whether an encoder or decoder within a model of transformers says that it is causal."""
    return _is_decoder_only(model) or any(
        vars(part).get("is_causal") is True for part in stack.modules()
    )


def behaves_causally(
    run: Callable[[Mapping[str, Tensor]], Tensor], token: Tensor, other: Tensor, tolerance: float
) -> bool:
    """Tests whether any torch model is causal: a token's output must ignore the next token.

    `run` gives the model's output for each token. `token` and `other` are ids of shape (1, 1).
    """
    first, second = (run({"input_ids": torch.cat([token, one], 1)}) for one in (token, other))
    return overall_difference(first[0, 0], second[0, 0]) <= tolerance


def shifts_labels(model: Module) -> bool:
    """Whether the loss predicts each label from the position before it, and so never the first."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    model = unwrapped(model)
    loss = LOSS_MAPPING.get(getattr(model, "loss_type", None))
    if loss is None:  # GPT-2 has no `loss_type`, and nor may a user's subclass.
        return _is_decoder_only(model)
    return loss is ForCausalLMLoss and not has_encoder(model)


def has_encoder(model: Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _is_decoder_only(model: Module) -> bool:
    return not has_encoder(model) and bool(getattr(model, "can_generate", bool)())
