"""Fills the KV cache as a padded call would, while the layers work on the unique tokens."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import DynamicCache

from fastcollate.model.compaction.calls import is_cache
from fastcollate.model.compaction.compact_options import Unsupported
from fastcollate.model.compaction.unique_tokens import UniqueTokens
from fastcollate.model.intercept import Call
from fastcollate.model.structure import defining_module
from fastcollate.model.tensors import map_tensors


class _ConvertingCache:
    """Stores converted keys and values in an empty cache, and returns the layer's unchanged."""

    def __init__(
        self, cache: Any, convert: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    ) -> None:
        self._cache, self._convert = cache, convert

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return self._cache.get_seq_length(*args, **kwargs)

    def update(
        self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._cache.update(*self._convert(key, value), *args, **kwargs)
        return key, value


def for_unique_tokens(cache: object, tokens: UniqueTokens) -> _ConvertingCache:
    if type(cache) not in (DynamicCache, _ConvertingCache):
        raise Unsupported(f"the model fills a {type(cache).__name__}")
    return _ConvertingCache(
        cache, lambda key, value: (_padded(tokens, key), _padded(tokens, value))
    )


def pad_shared_keys(call: Call, tokens: UniqueTokens) -> None:
    """Scatters the keys and values that Gemma's layers share in a dict back to the padded batch.

    The later layers that use them are about to get the padded batch too.
    """
    shared = call.kwargs.get("shared_kv_states") or {}
    for name, tensors in shared.items():
        shared[name] = map_tensors(partial(_padded, tokens), tensors)


def _padded(tokens: UniqueTokens, unique: Tensor) -> Tensor:
    """Scatters keys or values, whose heads come before their tokens, to the padded batch."""
    return tokens.scatter(unique.transpose(1, 2)).transpose(1, 2)


def with_unshifted_keys(layer: Module, call: Call) -> Call:
    """Returns the call with a cache that undoes the shift of the rows' positions.

    A cache holds keys after RoPE, so the keys of shifted rows are rotated back. That suits layers
    that rotate all their keys with their module's `apply_rotary_pos_emb`. For any other layer,
    `StackCheck` finds that the cache differs from the padded call's, and then no row is shifted.
    """

    def unshift(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        rotate = sys.modules[defining_module(layer.forward)].apply_rotary_pos_emb
        cos, sin = (table[:, :1].float() for table in call.kwargs["position_embeddings"])
        # YaRN scales its tables.
        scale = cos.hypot(sin)
        return rotate(key[:, :0].float(), key.float(), cos / scale, sin / scale)[1].to(key), value

    def wrapped(argument: Any) -> Any:
        return _ConvertingCache(argument, unshift) if is_cache(argument) else argument

    kwargs = {name: wrapped(value) for name, value in call.kwargs.items()}
    return Call(call.function, tuple(map(wrapped, call.args)), kwargs)
