"""What compacting must know of a model. None of it refers to the model, so it can be cached."""

from __future__ import annotations

import inspect
from dataclasses import dataclass

from torch import nn
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm

from fastcollate.compaction.prices import Prices
from fastcollate.compaction.ways import LAYOUTS, WAYS, Way
from fastcollate.leaks import models

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXING = (nn.Conv1d, nn.Conv2d, nn.RNNBase)


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder, without a head."""

    name: str
    # The names of its `forward`'s parameters, in order.
    parameters: tuple[str, ...]
    is_causal: bool
    first_position: int
    # The widest line that a block mask is right for, or `None` under flash attention.
    mask_width: int | None
    # The widest batch in which a token's position is encoded as it is in a narrower one.
    stable_width: int | None
    prices: Prices
    # Why rows can't share a line.
    joining_obstacle: str | None
    # Why the padding can't be left out at all.
    layout_obstacle: str | None

    @classmethod
    def of(cls, name: str, module: Module, is_decoder_only: bool) -> Stack:
        parameters = _parameters(module)
        flags = (getattr(part, "is_causal", None) is True for part in module.modules())
        is_causal = is_decoder_only or any(flags)
        window = models.window(module)
        # Some encoders' configs give the window's whole width, and others one side of it.
        limits = [models.most_positions(module), window and (window if is_causal else window // 2)]
        mask_width = min((limit for limit in limits if limit and limit > 0), default=2**31)
        return cls(
            name,
            parameters,
            is_causal,
            models.first_position(module),
            None if models.uses_flash(module) else mask_width,
            _stable_width(module.config),
            Prices.of(module),
            _joining_obstacle(module, parameters),
            _layout_obstacle(module, is_causal),
        )


@dataclass(frozen=True)
class Anatomy:
    # In the order of the modules, so a decoder is the last.
    stacks: tuple[Stack, ...]
    # Whether its head gives a logit for each word of the vocabulary.
    has_lm_head: bool
    is_encoder_decoder: bool
    is_sharded: bool
    is_compiled: bool

    @classmethod
    def of(cls, model: Module) -> Anatomy:
        found = {name: part for name, part in model.named_modules() if _takes_tokens(part)}
        innermost = {
            name: part
            for name, part in found.items()
            if not any(other is not part and _takes_tokens(other) for other in part.modules())
        }
        head = getattr(model, "get_output_embeddings", lambda: None)()
        has_encoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
        is_decoder_only = not has_encoder and getattr(model, "can_generate", bool)()
        return cls(
            tuple(Stack.of(name, part, is_decoder_only) for name, part in innermost.items()),
            head is not None,
            has_encoder,
            models.is_sharded(model),
            any(_is_compiled(part) for part in model.modules()),
        )

    @property
    def shifts_labels(self) -> bool:
        return self.has_lm_head and not self.is_encoder_decoder and self.stacks[-1].is_causal

    def obstacles(self) -> dict[Way, str]:
        """The ways that need not be tried, and why."""
        if not self.stacks:
            return dict.fromkeys(WAYS, "the model holds no text model of transformers")
        if self.is_compiled:
            return dict.fromkeys(WAYS, "a compiled model would be compiled again for each shape")
        found: dict[Way, str] = {}
        if not self.has_lm_head:
            found["sparse"] = "the model has no language modelling head"
        for stack in self.stacks:
            if not stack.is_causal:
                found["prefix"] = "the model's tokens see those after them"
            elif stack.mask_width is None:
                found["prefix"] = "flash attention takes no block mask"
            if stack.joining_obstacle:
                found |= dict.fromkeys(LAYOUTS[1:], stack.joining_obstacle)
            if stack.layout_obstacle:
                found |= dict.fromkeys(LAYOUTS, stack.layout_obstacle)
        if self.is_encoder_decoder:
            found |= dict.fromkeys(LAYOUTS[1:], "the model is an encoder-decoder")
        return found


def _parameters(module: Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _takes_tokens(module: Module) -> bool:
    is_transformers = hasattr(type(module), "base_model_prefix")
    return is_transformers and {"input_ids", "attention_mask"} <= set(_parameters(module))


def _is_compiled(module: Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


# In half precision, a leak through a few tokens could pass for rounding. So these aren't tried.


def _layout_obstacle(module: Module, is_causal: bool) -> str | None:
    if any(isinstance(part, _BatchNorm) for part in module.modules()):
        return "batch norm in the model's stack couples the rows"
    if not is_causal and any(isinstance(part, _MIXING) for part in module.modules()):
        return "the model's convolutions or recurrent layers see the padding"
    return None


def _joining_obstacle(module: Module, parameters: tuple[str, ...]) -> str | None:
    kinds = set(getattr(module.config, "layer_types", None) or ())
    if kinds - _ATTENTION_LAYERS or any(isinstance(part, _MIXING) for part in module.modules()):
        return "the model has layers that mix tokens without an attention mask"
    if "position_ids" not in parameters:
        return "the model takes no position_ids"
    attention = module.config._attn_implementation
    if attention not in ("sdpa", "eager") and not models.uses_flash(module):
        return f"{attention} takes neither a block mask nor offsets"
    return None


def _stable_width(config: object) -> int | None:
    """Dynamic RoPE and LongRoPE choose their frequencies by the batch's last position."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for one in (rope, *rope.values()):
        kind = str(one.get("rope_type", one.get("type"))) if isinstance(one, dict) else ""
        if kind == "longrope" or "dynamic" in kind:
            names = ("original_max_position_embeddings", "max_position_embeddings")
            sizes = [one.get(names[0]), *(getattr(config, name, None) for name in names)]
            return min((int(size) for size in sizes if size), default=0)
    return None
