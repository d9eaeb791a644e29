"""Takes over a layer's attention when the layer is given the unique tokens.

Gradient checkpointing runs a layer again after `compact` has ended, maybe in another thread. So
nothing but the layer's own arguments can say how it attends: it gets a `CompactMask` as its
attention mask, and transformers' attention functions are wrapped, once, to look for one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface

from fastcollate.model.compaction import kernel_check, kernels
from fastcollate.model.compaction.compact_options import Unsupported
from fastcollate.model.compaction.kernels import AttentionCall, CompactMask


def has_attention_interface() -> bool:
    return hasattr(AttentionInterface, "get_interface")


@cache
def install() -> None:
    """Wraps transformers' attention functions so that they accept a `CompactMask`.

    Any other mask goes straight to the function that transformers would have called.
    """
    get_interface = AttentionInterface.get_interface

    def get_wrapped_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return partial(_dispatch, get_interface(*args, **kwargs))

    AttentionInterface.get_interface = get_wrapped_interface


def _dispatch(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[4] if len(args) > 4 else kwargs.get("attention_mask"), CompactMask):
        return _attend(stock, *args, **kwargs)
    return stock(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    stock: Callable[..., Any],
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CompactMask,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Computes attention over the unique tokens, with the first kernel that passes its check.

    The inputs are (1, heads, tokens, features), and the output is (1, tokens, heads, features).
    """
    mask, names = attention_mask, _parameters(stock)[5:]
    options = dict(zip(names, args, strict=False)) | options
    if any(
        one.ndim != 4 or one.shape[::2] != (1, mask.tokens.count) for one in (query, key, value)
    ):
        raise Unsupported("the model's attention has other queries or keys than its tokens")
    for name in names:
        if isinstance(options.get(name), Tensor) and options[name].ndim > 1:
            raise Unsupported(f"the model's attention takes {name}")
    # Flash attention would use `position_ids` to look for packed sequences.
    options.pop("position_ids", None)
    call = AttentionCall(stock, module, options)
    if call.decides_causality(mask) and not call.is_causal:
        raise Unsupported("the model's mask is causal, but its attention is not")
    fitting = kernels.fitting(call, mask, query, value)
    proven = (one for one in fitting if kernel_check.passes(one, call, mask, query, key, value))
    kernel = next(proven, kernels.padded)
    # Squeezing costs nothing in the backward pass, where indexing would.
    output = kernel(call, mask, *(one.squeeze(0).transpose(0, 1) for one in (query, key, value)))
    return output.unsqueeze(0), None


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)
