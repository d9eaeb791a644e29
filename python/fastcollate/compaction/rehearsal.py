"""Runs a model as training would, and leaves no trace of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.checkpoint import checkpoint

from fastcollate.leaks import models

_IS_CHECKPOINTED, _CHECKPOINT = "gradient_checkpointing", "_gradient_checkpointing_func"
# Buffers of these types are masks or quantized weights: large, and never written.
_CONSTANT = (torch.bool, torch.int8, torch.uint8, torch.int32)


@contextmanager
def rehearsing(
    all_models: Sequence[Module], *, has_dropout: bool, adds_checkpoints: bool = False
) -> Iterator[None]:
    """Afterwards the generators, the buffers and the modules' settings are as they were.

    Evaluation mode would also turn dropout off, but it would hide what couples the rows in
    training, such as batch norm, and it would turn off gradient checkpointing.
    """
    modules = [module for model in all_models for module in model.modules()]
    configs = [module.config for module in modules if hasattr(type(module), "config_class")]
    holders = [vars(holder) for holder in {id(one): one for one in modules + configs}.values()]
    holders += [module._buffers for module in modules]
    settings = [
        (holder, {k: v for k, v in holder.items() if _is_state(k, v)}) for holder in holders
    ]
    buffers = [buffer for model in all_models for buffer in model.buffers()]
    copies = [(one, one.detach().clone()) for one in buffers if one.dtype not in _CONSTANT]
    try:
        for module in modules:
            if adds_checkpoints and hasattr(module, _IS_CHECKPOINTED):
                vars(module)[_IS_CHECKPOINTED] = True
            if vars(module).get(_IS_CHECKPOINTED):
                # `autograd.grad` can't pass through a reentrant checkpoint.
                vars(module)[_CHECKPOINT] = partial(checkpoint, use_reentrant=False)
            if isinstance(module, _DropoutNd) and not has_dropout:
                module.p = 0.0
        for holder, saved in settings if not has_dropout else ():
            holder.update({name: 0.0 for name, value in saved.items() if _is_rate(name, value)})
        with models.keeping_generators(next(all_models[0].parameters()).device):
            yield
    finally:
        for holder, saved in settings:
            for name in (_IS_CHECKPOINTED, _CHECKPOINT):
                holder.pop(name, None)
            holder.update(saved)
        with torch.no_grad():
            for buffer, copy in copies:
                if not torch.equal(buffer, copy):
                    buffer.copy_(copy)


def _is_state(name: str, value: Any) -> bool:
    return isinstance(value, bool | int | float | Tensor) or name in (_IS_CHECKPOINTED, _CHECKPOINT)


def _is_rate(name: str, value: Any) -> bool:
    return isinstance(value, float) and ("drop" in name or "jitter" in name)


def has_reentrant_checkpoints(model: Module) -> bool:
    for module in model.modules():
        if vars(module).get(_IS_CHECKPOINTED) and _CHECKPOINT in vars(module):
            return bool(
                getattr(vars(module)[_CHECKPOINT], "keywords", {}).get("use_reentrant", True)
            )
    return False
