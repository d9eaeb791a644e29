"""Checks an attention kernel on its device, forward and backward, before its first use."""

from __future__ import annotations

import logging
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from fastcollate.base import private_api
from fastcollate.model.compaction import kernels
from fastcollate.model.compaction.kernels import AttentionCall, CompactMask, Kernel
from fastcollate.model.compaction.mask_rules import MaskRule
from fastcollate.model.compaction.unique_tokens import UniqueTokens
from fastcollate.model.compare import overall_difference, rounding_error
from fastcollate.model.tensors import to_device

_LENGTHS, _SHARED, _WINDOW = np.array([24, 17, 9]), 8, 5
# Both kernels round their inputs' products, the softmax and the output. A misaligned mask is off
# by about 1.
_ROUNDINGS = 16

_logger = logging.getLogger("fastcollate")
_results: dict[Hashable, bool] = {}


def passes(kernel: Kernel, call: AttentionCall, mask: CompactMask, *tensors: Tensor) -> bool:
    """Whether `kernel` matches the model's attention on a made-up batch. The result is cached.

    `tensors` are a real call's queries, keys and values. Only their devices, dtypes and the number
    and size of their heads are used.
    """
    rule = mask.rule or MaskRule()
    left, right = (side and _WINDOW for side in (rule.left, rule.right))
    options = call.options | {"dropout": 0.0}
    if call.is_flash and options.get("sliding_window"):
        options["sliding_window"] = _WINDOW
    given = frozenset(name for name, value in options.items() if value is not None)
    kinds = tuple((one.device, one.dtype, *one.shape[1::2]) for one in tensors)
    implementation = private_api.ATTENTION_IMPLEMENTATION.of(vars(call.module).get("config"), None)
    settings = left, right, call.is_causal, given, rounding_error(tensors[0])
    key = kernel, call.stock, implementation, kinds, settings
    if key not in _results:
        call = call._replace(options=options)
        sample = _sample_mask(call, MaskRule(left, right), tensors[0])
        problem = _problem(kernel, call, sample, tensors)
        _results[key] = problem is None
        if problem:
            _logger.info("compact does not use its %s attention: %s", kernel.__name__, problem)
    return _results[key]


def _sample_mask(call: AttentionCall, rule: MaskRule, query: Tensor) -> CompactMask:
    """A mask for three padded rows. If attention is causal, two of them share a prefix."""
    columns = np.arange(_LENGTHS.max())
    kept = columns < _LENGTHS[:, None]
    ids = np.where(columns < _SHARED, [[0], [0], [2]], [[0], [1], [2]])
    is_causal = call.is_causal if call.is_flash else rule.is_causal
    tokens = UniqueTokens(kept, features=ids.astype(np.int64) if is_causal else None)
    if call.is_flash:
        return CompactMask(tokens, to_device(kept, query.device), rule)
    ahead = columns - columns[:, None]
    left, right = (len(columns) if side is None else side for side in (rule.left, rule.right))
    sees = ((ahead >= -left) & (ahead <= right) & kept[:, None, None]) | (ahead == 0)
    stock = to_device(sees, query.device)
    if not call.is_sdpa:
        stock = (~stock).to(query.dtype) * torch.finfo(query.dtype).min
    return CompactMask(tokens, stock, rule)


def _problem(
    kernel: Kernel, call: AttentionCall, mask: CompactMask, like: tuple[Tensor, ...]
) -> str | None:
    generator, device = torch.Generator().manual_seed(0), like[0].device

    def random(heads: int, features: int, dtype: torch.dtype) -> Tensor:
        shape = mask.tokens.count, heads, features
        values = torch.randn(shape, generator=generator, device="cpu") / features**0.25
        return values.to(device, dtype)

    def results(kernel: Kernel) -> list[Tensor]:
        output = kernel(call, mask, *inputs).float()
        return [output.detach(), *torch.autograd.grad(output, inputs, direction)]

    # Neither gradient checkpointing nor activation offloading may see these tensors.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        inputs = [random(one.shape[1], one.shape[3], one.dtype).requires_grad_() for one in like]
        direction = random(like[0].shape[1], like[2].shape[3], torch.float32)
        try:
            pairs = list(zip(results(kernel), results(kernels.padded), strict=True))
        except Exception as error:  # A kernel may refuse this device, dtype or size of head.
            return f"it raised {type(error).__name__}: {error}"
    for found, expected in pairs:
        difference = overall_difference(found, expected)
        if not difference <= _ROUNDINGS * rounding_error(like[0]):
            return f"it differs from the model's own attention by {difference:.1e}"
    return None
