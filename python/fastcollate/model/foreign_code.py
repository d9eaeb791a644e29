"""Finds the hooks and the dropout in a model, which can both change from one call to the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn import Module
from torch.nn.modules.dropout import _DropoutNd

from fastcollate.model.intercept import own_forward
from fastcollate.model.structure import defining_module

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Hooks and patches from these modules are safe with `compact`. They record outputs that we scatter
# back, or move, cast or shard weights, or swap kernels.
_HARMLESS = (
    "transformers.utils.",
    "transformers.modeling_",
    "transformers.models.",
    "torch.nn.",
    "torch.distributed.fsdp.",
    "torch.distributed._composable",
    "torch._dynamo.",
    "deepspeed.",
    "liger_kernel.",
    "bitsandbytes.",
    "trl.models.activation_offloading",
    "trl.trainer.grpo_trainer",
    "peft.peft_model",
    "peft.utils.other",
    "peft.tuners.lora.layer",
)


class ForeignCode(NamedTuple):
    """The names of the first inner module and the first embedding that a user hooked or patched."""

    # Such code would see the unique tokens in place of the rows, or the outputs at padding.
    inner: str | None
    # Such code sees the padded batch, but may treat equal tokens differently, as NEFTune does.
    embedding: str | None

    @classmethod
    def of(cls, model: Module) -> ForeignCode:
        inner = embedding = None
        for name, part in model.named_modules():
            if part is not model and any(map(is_foreign, _code_on(part))):
                if isinstance(part, nn.Embedding) and not _is_in_list(name):
                    embedding = embedding or name
                else:
                    inner = inner or name
        return cls(inner, embedding)


def is_foreign(function: Any) -> bool:
    return not defining_module(function).startswith(_HARMLESS)


def _code_on(module: Module) -> Iterator[Any]:
    for name in HOOKS:
        yield from vars(module)[name].values()
    if forward := own_forward(module):
        yield forward


def _is_in_list(name: str) -> bool:
    return any(map(str.isdigit, name.split(".")))


def dropout_rates(holder: object) -> list[str]:
    """The attributes of a module or a config that make training random."""
    if isinstance(holder, _DropoutNd):
        return ["p"] * (holder.p > 0)
    rates = (name for name, value in vars(holder).items() if type(value) is float and value > 0)
    return [name for name in rates if "drop" in name or "jitter" in name]


def has_dropout(model: Module) -> bool:
    """Whether a module in training mode has dropout, itself or in its config.

    A few attention layers store no rate, and read the config's.
    """
    training = [part for part in model.modules() if part.training]
    configs = (vars(part).get("config") for part in training)
    is_in_config = any(getattr(config, "attention_dropout", 0) for config in configs)
    has_own = any(vars(part).keys() & {"attention_dropout", "dropout"} for part in training)
    return any(map(dropout_rates, training)) or (is_in_config and not has_own)
