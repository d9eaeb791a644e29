"""What can be read from a torch model without running it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from fastcollate.base import private_api

if TYPE_CHECKING:
    from transformers import Trainer

# The names that configs give to how far a token of some layers can see.
_WINDOWS = ("sliding_window", "local_attention", "attention_chunk_size", "window_size")


@contextmanager
def autocast_of(trainer: Trainer) -> Iterator[None]:
    """Enters accelerate's autocast, and the one that transformers 4 adds to it on a CPU."""
    with trainer.accelerator.autocast(), trainer.autocast_smart_context_manager():
        yield


def unwrapped(module: Module) -> Module:
    """The model without the wrappers of peft, DDP, FSDP, DeepSpeed and `torch.compile`."""
    package = type(module).forward.__module__.partition(".")[0]
    if package == "peft" and hasattr(module, "get_base_model"):
        return unwrapped(module.get_base_model())
    for name in ("module", "_fsdp_wrapped_module", "_orig_mod"):
        if package in ("torch", "deepspeed") and name in module._modules:
            return unwrapped(module._modules[name])
    return module


def ordinary_ids(model: Module) -> range:
    """Ids for made-up tokens. Special tokens lie at either end of a vocabulary."""
    if hasattr(model, "get_input_embeddings"):
        model = model.get_input_embeddings()
    for module in model.modules():
        if size := getattr(module, "num_embeddings", 0):
            return range(size // 4, size // 2 + 1)
    raise ValueError("found no embedding in the model to make up tokens for; pass rows=")


def first_position(model: Module) -> int:
    """The first token's position id: 0, or the padding's index plus 1 in RoBERTa and its kin."""
    tables = (getattr(module, "position_embeddings", None) for module in model.modules())
    indices = (getattr(table, "padding_idx", None) for table in tables)
    return next((int(index) + 1 for index in indices if index is not None), 0)


def _configs(model: Module) -> tuple[object, object]:
    """The model's config and that of its text, which differ in a multimodal model."""
    configs = (getattr(module, "config", None) for module in model.modules())
    config = next((one for one in configs if hasattr(one, "get_text_config")), None)
    return config, config and config.get_text_config()


def uses_flash(model: Module) -> bool:
    return "flash" in str(private_api.ATTENTION_IMPLEMENTATION.of(_configs(model)[1], None))


def window(model: Module) -> int | None:
    """The model's smallest attention window, in tokens; `None` if it has none.

    A longer document needs the mask that the model makes, which a block mask would replace.
    """
    sizes = (getattr(_configs(model)[1], name, None) for name in _WINDOWS)
    return min((size for size in sizes if type(size) is int and size > 0), default=None)


def has_router_loss(model: Module, trainer: Trainer | None = None) -> bool:
    """Whether the loss of a mixture of experts has a term that balances their load."""
    if hasattr(trainer, "aux_loss_enabled"):  # trl's trainers overrule the config.
        return bool(getattr(trainer, "aux_loss_enabled"))  # noqa: B009
    config = _configs(model)[1]
    weights = (getattr(config, name, 1) for name in ("router_aux_loss_coef", "aux_loss_coef"))
    return bool(getattr(config, "output_router_logits", False)) and all(weights)


def most_positions(model: Module) -> int | None:
    most = getattr(_configs(model)[1], "max_position_embeddings", None)
    return None if most is None else int(most) - first_position(model)


def text_config_name(model: Module) -> str:
    """How a user reaches the config whose `use_cache` the model reads."""
    config, text = _configs(model)
    names = [name for name, part in getattr(config, "__dict__", {}).items() if part is text]
    return ".".join(["model.config", *names[:1]])


def is_sharded(model: Module) -> bool:
    """Whether the model runs under FSDP or DeepSpeed.

    Under FSDP and ZeRO-3, every call of a layer gathers its weights from all ranks.
    """
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    is_wrapped = not kinds.isdisjoint({"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"})
    return is_wrapped or any(hasattr(weight, "ds_id") for weight in model.parameters())


def is_autocast(model: Module) -> bool:
    return bool(torch.is_autocast_enabled(next(model.parameters()).device.type))


def mask_dtype(model: Module) -> str:
    """The dtype that an additive attention mask needs: the queries' dtype.

    On CUDA, a mask of another dtype is refused or misread.
    """
    if is_autocast(model):
        dtype = torch.get_autocast_dtype(next(model.parameters()).device.type)
    else:
        dtypes = (part.dtype for part in model.parameters() if part.is_floating_point())
        dtype = next(dtypes, torch.float32)
    return str(dtype).removeprefix("torch.")
