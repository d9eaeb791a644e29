"""Attention over the unique tokens. Each kernel takes and gives (tokens, heads, features)."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fastcollate import _native
from fastcollate.model.compaction.mask_rules import CAUSAL, MaskRule
from fastcollate.model.compaction.unique_tokens import UniqueTokens
from fastcollate.model.compare import compute_dtype
from fastcollate.model.tensors import to_device

# On a CPU, one more call of attention costs about as much as this many pairs of query and key.
_PAIRS_IN_A_CALL = 2048
# An accelerator idles between small calls, so there a call must save this share of all pairs.
_SHARE_IN_A_CALL = 1 / 4


class CompactMask:
    """What a layer gets in place of its attention mask."""

    def __init__(self, tokens: UniqueTokens, stock: Tensor | None, rule: MaskRule | None) -> None:
        """`stock` is the mask that the model made for the padded batch.

        With a `rule`, each query attends to just the keys of its segment that the rule allows.
        """
        self.tokens, self.stock, self.rule = tokens, stock, rule
        # The groups that `grouped` has derived from this mask, cached for the next layer.
        self.groups: dict[tuple[torch.device, torch.dtype], _Groups] = {}


class AttentionCall(NamedTuple):
    """The model's own attention function, with all its arguments but the tensors."""

    stock: Callable[..., Any]
    module: Module
    options: dict[str, Any]

    @property
    def is_flash(self) -> bool:
        # A kernel from the Hub is registered as a partial of this function.
        return getattr(self.stock, "func", self.stock) is flash_attention_forward

    @property
    def is_sdpa(self) -> bool:
        return self.stock is sdpa_attention_forward

    @property
    def is_causal(self) -> bool:
        """Whether SDPA or flash attention would attend causally if it were given no mask."""
        given = self.options.get("is_causal")
        is_causal = getattr(self.module, "is_causal", True) if given is None else given
        return bool(is_causal) and (self.is_sdpa or self.is_flash)

    def decides_causality(self, mask: CompactMask) -> bool:
        """Whether the plan is right only if the model would attend causally without a mask."""
        if self.is_flash:
            return mask.tokens.shared > 0
        return mask.stock is None or (self.is_sdpa and mask.tokens.shared > 0)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **changes: Any
    ) -> Tensor:
        """Takes and gives (rows, tokens, heads, features)."""
        tensors = (one.transpose(1, 2) for one in (query, key, value))
        return self.stock(self.module, *tensors, mask, **self.options | changes)[0]


Kernel: TypeAlias = Callable[[AttentionCall, CompactMask, Tensor, Tensor, Tensor], Tensor]


def fitting(
    call: AttentionCall, mask: CompactMask, query: Tensor, value: Tensor
) -> Iterator[Kernel]:
    """The kernels that can compute this call, quickest first."""
    if call.is_flash:
        yield flash
        return
    is_half = compute_dtype(query) in (torch.float16, torch.bfloat16)
    is_plain = not call.options.get("dropout") and query.shape[-1] == value.shape[-1]
    if call.is_sdpa and mask.rule is not None and is_half and is_plain and has_varlen(query.device):
        yield varlen
    yield grouped


def padded(
    call: AttentionCall, mask: CompactMask, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Attention on the padded batch. The other kernels are checked against this one."""
    query, key, value = (mask.tokens.scatter(one.unsqueeze(0)) for one in (query, key, value))
    return mask.tokens.gather(call(query, key, value, mask.stock)).squeeze(0)


def has_varlen(device: torch.device) -> bool:
    return device.type == "cuda" and varlen_function() is not None


@cache
def varlen_function() -> Callable[..., Tensor] | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    # Its first version had no windows and no scale.
    return varlen_attn if "window_size" in inspect.signature(varlen_attn).parameters else None


@cache
def _takes_grouped_heads(function: Callable[..., Tensor]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


def varlen(
    call: AttentionCall, mask: CompactMask, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Calls torch's variable-length kernel once, which must align windows at the bottom right."""
    function, rule, dtype = varlen_function(), mask.rule, compute_dtype(query)
    assert function is not None
    assert rule is not None
    key, value, offsets = _segments(mask.tokens, key.to(dtype), value.to(dtype))
    window = tuple(-1 if side is None else side for side in (rule.left, rule.right))
    options = {"scale": call.options.get("scaling"), "window_size": window}
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        if _takes_grouped_heads(function):
            options["enable_gqa"] = True
        else:
            key, value = (one.repeat_interleave(repeats, 1) for one in (key, value))
    return function(query.to(dtype), key, value, *offsets, **options)


def flash(
    call: AttentionCall, mask: CompactMask, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Calls the model's flash attention once, which applies the window, softcap and sinks."""
    key, value, offsets = _segments(mask.tokens, key, value)
    names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    query, key, value = (one.unsqueeze(0) for one in (query, key, value))
    return call(query, key, value, None, **dict(zip(names, offsets, strict=True))).squeeze(0)


def _segments(
    tokens: UniqueTokens, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, int, int]]:
    """Returns the keys and values of one segment after another, and their boundaries.

    The boundaries are the query offsets, the key offsets, and the most queries and keys in a
    segment.
    """
    plan, device = tokens.plan, key.device
    if tokens.shared:
        slots = tokens.index("key slots", lambda: plan.slots[plan.keys], device)
        key, value = tokens.take(key, slots), tokens.take(value, slots)
    queries = tokens.index("query offsets", lambda: plan.query_offsets.astype(np.int32), device)
    keys = tokens.index("key offsets", lambda: plan.key_offsets.astype(np.int32), device)
    most_queries, most_keys = np.diff(plan.query_offsets).max(), np.diff(plan.key_offsets).max()
    return key, value, (queries, keys, int(most_queries), int(most_keys))


def grouped(
    call: AttentionCall, mask: CompactMask, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Calls the model's attention function once for each group of segments of similar size."""
    kind = query.device, compute_dtype(query)
    if kind not in mask.groups:
        mask.groups[kind] = _Groups(mask, call.is_sdpa, *kind)
    groups, tokens, outputs = mask.groups[kind], mask.tokens, []
    queries = query.index_select(0, groups.query_slots).split(groups.query_counts)
    keys, values = (
        tokens.take(one, groups.key_slots).split(groups.key_counts) for one in (key, value)
    )
    for rows, group_mask, *tensors in zip(
        groups.rows, groups.masks, queries, keys, values, strict=True
    ):
        query, key, value = (one.unflatten(0, (rows, -1)) for one in tensors)
        changes = {"is_causal": groups.is_causal} if group_mask is None else {}
        outputs.append(call(query, key, value, group_mask, **changes).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups.places)


class _Groups:
    """The indices and masks for `grouped`.

    Each segment is padded to the largest of its group, by repeating its last query and key.
    """

    def __init__(
        self, mask: CompactMask, is_sdpa: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        plan, self.is_causal = mask.tokens.plan, mask.rule is not None and mask.rule.is_causal
        query_lengths, key_lengths = np.diff(plan.query_offsets), np.diff(plan.key_offsets)
        share = 0 if device.type == "cpu" else _SHARE_IN_A_CALL
        price = max(_PAIRS_IN_A_CALL, share * float(query_lengths @ key_lengths))
        window = None if mask.rule is None or not is_sdpa else mask.rule[:2]
        self.rows: list[int] = []
        self.masks: list[Tensor | None] = []
        query_slots, key_slots = [], []
        for group in _native.group_rows(
            query_lengths.tolist(), key_lengths.tolist(), call=price, pair=1.0
        ):
            queries, _ = _padded_ranges(plan.query_offsets[group], query_lengths[group])
            keys, is_key = _padded_ranges(plan.key_offsets[group], key_lengths[group])
            # SDPA's quickest kernels take no mask. A causal query never reaches the padding.
            is_square = (query_lengths[group] == key_lengths[group]).all()
            if (window == CAUSAL[:2] and is_square) or (window == (None, None) and is_key.all()):
                self.masks.append(None)
            else:
                own = _cut_out(mask, plan.sources[queries], plan.keys[keys], is_key, device)
                self.masks.append(_additive(own, dtype) if is_sdpa else own)
            self.rows.append(len(group))
            query_slots.append(queries.ravel())
            key_slots.append(plan.slots[plan.keys[keys]].ravel())
        self.query_counts = [len(slots) for slots in query_slots]
        self.key_counts = [len(slots) for slots in key_slots]
        all_queries = np.concatenate(query_slots)
        self.query_slots = to_device(all_queries, device)
        self.key_slots = to_device(np.concatenate(key_slots), device)
        # For each unique token, the index of its first copy among the padded queries.
        self.places = to_device(np.unique(all_queries, return_index=True)[1], device)


def _padded_ranges(
    starts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    steps = np.arange(lengths.max())
    return starts[:, None] + np.minimum(steps, lengths[:, None] - 1), steps < lengths[:, None]


def _cut_out(
    mask: CompactMask,
    queries: NDArray[np.int64],
    keys: NDArray[np.int64],
    is_key: NDArray[np.bool_],
    device: torch.device,
) -> Tensor:
    """The model's own mask at these positions, of shape (segments, heads, queries, keys)."""
    width, stock = mask.tokens.width, mask.stock
    rows = to_device(queries[:, :1, None] // width, device)
    query_columns = to_device(queries[:, :, None] % width, device)
    key_columns = to_device(keys[:, None, :] % width, device)
    if stock is None:
        own = (key_columns <= query_columns).unsqueeze(1)
    else:
        whole = stock.to(device).expand(mask.tokens.rows, -1, width, width)
        own = whole[rows, :, query_columns, key_columns].movedim(-1, 1)
    hidden = False if own.dtype == torch.bool else torch.finfo(own.dtype).min
    return own.masked_fill(to_device(~is_key[:, None, None, :], device), hidden)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean mask into an additive one, once for all layers.

    SDPA would otherwise do so in each layer, and keep each copy for the backward pass.
    """
    if mask.dtype != torch.bool:
        return mask
    return torch.full_like(mask, float("-inf"), dtype=dtype).masked_fill_(mask, 0.0)
