"""Moves tensors between the padded batch and its unique tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastcollate import _native
from fastcollate.model.compaction.compact_options import Unsupported
from fastcollate.model.tensors import to_device


class UniqueTokens:
    """The indices that gather one batch's unique tokens, and scatter them back.

    rust/core/src/compact/unique_tokens.rs defines `plan`'s arrays, and the words slot and segment.
    """

    def __init__(
        self,
        kept: NDArray[np.bool_],
        documents: NDArray[np.bool_] | None = None,
        features: NDArray[np.int64] | None = None,
    ) -> None:
        """`documents` marks where a pack's documents start."""
        starts = np.zeros_like(kept) if documents is None else documents.copy()
        starts[:, 0] = True
        self.rows, self.width = kept.shape
        self.plan = _native.plan_tokens(
            kept.ravel().view(np.uint8),
            starts.ravel().view(np.uint8),
            np.empty(0, np.int64) if features is None else features.ravel(),
        )
        self.count = len(self.plan.sources)
        # How many of the kept tokens are not computed, since an equal one is.
        self.shared = int(kept.sum()) - self.count
        self._indices: dict[tuple[str, torch.device], Tensor] = {}

    def index(self, name: str, make: Callable[[], NDArray[Any]], device: torch.device) -> Tensor:
        """The indices that `make` returns, as a tensor that is cached by name and device."""
        if (name, device) not in self._indices:
            self._indices[name, device] = to_device(make(), device)
        return self._indices[name, device]

    def gather(self, padded: Tensor, axis: int = 0) -> Tensor:
        """Gathers the unique tokens, from the axes (rows or 1, width) to (1, unique tokens)."""
        if padded.shape[axis] == self.rows:
            index = self.index("sources", lambda: self.plan.sources, padded.device)
        else:
            index = self.index("columns", lambda: self.plan.sources % self.width, padded.device)
        return padded.flatten(axis, axis + 1).index_select(axis, index).unsqueeze(axis)

    def scatter(self, unique: Tensor, axis: int = 0) -> Tensor:
        """Scatters (1, unique tokens) to (rows, width). Padding gets arbitrary tokens' values."""
        slots = self.index("slots", lambda: self.plan.slots, unique.device)
        return _Take.apply(unique.squeeze(axis), slots, axis, (self.rows, self.width), self.shared)

    def take(self, unique: Tensor, slots: Tensor) -> Tensor:
        """`unique[slots]`, where a shared token may come many times."""
        return _Take.apply(unique, slots.flatten(), 0, slots.shape, self.shared)


class _Take(torch.autograd.Function):  # type: ignore[misc]
    """`index_select` into axes of given sizes, with a shared token's gradient summed in float32.

    Its result is no view, since FSDP loses track of a view that a model changes in place.
    """

    @staticmethod
    def forward(
        context: Any, unique: Tensor, slots: Tensor, axis: int, sizes: tuple[int, ...], shared: int
    ) -> Tensor:
        context.slots, context.shape = slots, unique.shape
        context.axes = axis, axis + len(sizes) - 1
        context.dtype = torch.promote_types(unique.dtype, torch.float32) if shared else unique.dtype
        taken = unique.new_empty((*unique.shape[:axis], *sizes, *unique.shape[axis + 1 :]))
        torch.index_select(unique, axis, slots, out=taken.flatten(*context.axes))
        return taken

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient.new_zeros(context.shape, dtype=context.dtype)
        parts = gradient.flatten(*context.axes).to(context.dtype)
        total.index_add_(context.axes[0], context.slots, parts)
        return total.to(gradient.dtype), None, None, None, None


def token_axis(tensor: Tensor, rows: int, width: int, broadcasts: bool = False) -> int | None:
    """Where the axes (rows, width) start, if the tensor has a value for each token.

    One axis may come before them, as in Gemma 3n's states and Qwen-VL's positions.
    """
    firsts = (rows, 1) if broadcasts else (rows,)
    may_lead = tensor.ndim > 3 or not tensor.is_floating_point()
    found = [
        axis
        for axis in range(min(1 + may_lead, tensor.ndim - 1))
        if tensor.shape[axis] in firsts and tensor.shape[axis + 1] == width
    ]
    if len(found) > 1:
        raise Unsupported(f"the axes of a tensor of shape {tuple(tensor.shape)} are ambiguous")
    return found[0] if found else None
