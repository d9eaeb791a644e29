"""Calls a stack once for each group of rows of similar length, without their padding on the right.

This serves models whose layers can't take the unique tokens. No token moves to another column, so
it doesn't matter how a model counts positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fastcollate import _native
from fastcollate.model import properties
from fastcollate.model.compaction.calls import StackBatch
from fastcollate.model.compaction.compact_options import Method, NoWaste, Unsupported
from fastcollate.model.intercept import Call, Steps
from fastcollate.model.structure import parameters_of
from fastcollate.model.tensors import to_device

_CONTEXT = ("encoder_hidden_states", "encoder_attention_mask")
# Each part reads all weights and adds up their gradients, which costs as much as this many tokens.
_TOKENS_IN_A_PART = 64
# A part must also save this share of the batch, which keeps the parts few and large.
_SHARE_IN_A_PART = 1 / 32
# A decoder projects each of the encoder's tokens to keys and values, a sixth of its own work.
_CONTEXT_TOKEN = 1 / 6


class Split:
    """Splits a call into parts, or raises `Unsupported` if that is impossible or saves nothing."""

    method: Method = "split"
    obstacle = None

    def __init__(self, batch: StackBatch, is_one_part: bool, is_forced: bool) -> None:
        _require_support(batch)
        self._batch, (rows, width) = batch, batch.shape
        self._per_row, self._settings = _sort_arguments(batch)
        widths, contexts = _ends(batch.kept), self._contexts()
        whole = rows * (width + _CONTEXT_TOKEN * self._context_width)
        price = _SHARE_IN_A_PART * whole + (0 if is_forced else _TOKENS_IN_A_PART)
        groups = [list(range(rows))]
        while not is_one_part:
            groups = _native.group_rows(
                widths.tolist(), contexts.tolist(), call=price, query=1.0, key=_CONTEXT_TOKEN
            )
            if len(groups) > 1 or not is_forced or price < 1:
                break
            price /= 2
        # The rows of each part, its width, and how much of the encoder's output it needs.
        self.parts = [
            (np.sort(group), int(widths[group].max()), int(contexts[group].max()))
            for group in groups
        ]
        if self.parts[0][1:] == (width, self._context_width) and len(groups) == 1:
            raise NoWaste
        self.count = sum(len(group) * part_width for group, part_width, _ in self.parts)

    @property
    def _context_width(self) -> int:
        return self._per_row[_CONTEXT[0]].shape[1] if self._batch.has_context else 0

    def _contexts(self) -> NDArray[np.int64]:
        if (mask := self._per_row.get(_CONTEXT[1])) is None:
            return np.full(self._batch.shape[0], self._context_width)
        return _ends(self._batch.outer.host[mask] != 0)

    def require_exact_padding(self, is_checked: bool) -> None:
        """Raises `Unsupported` if the head uses padding whose outputs a split might change.

        The output of a query with no key depends on the width, and DeBERTa's padding has no key.
        """
        batch = self._batch
        if not (batch.kept & ~batch.real).any():
            return
        if (
            not is_checked
            or properties.window(batch.stack)
            or batch.has_blind_padding(batch.info.is_causal)
        ):
            raise Unsupported("the head uses outputs at padding that may attend to no token")

    def steps(self, call: Call) -> Steps:
        outputs = []
        for rows, width, context in self.parts:
            part = {
                name: tensor[
                    to_device(rows, tensor.device), : context if name in _CONTEXT else width
                ]
                for name, tensor in self._per_row.items()
            }
            outputs.append((yield call.with_keywords(self._settings | part)))
        merged = {name: self._merge(name, [one[name] for one in outputs]) for name in outputs[0]}
        if self._batch.returns_cache:
            names = {field.name for field in fields(outputs[0])} & {"cache", "past_key_values"}
            merged |= dict.fromkeys(names, _NoCache())
        return type(outputs[0])(**merged)

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(self._merge(name, layer) for layer in zip(*parts, strict=True))
        if parts[0] is None:
            return None
        if name not in ("last_hidden_state", "hidden_states", "router_logits", "pooler_output"):
            raise Unsupported(f"the model returns {name}, which can't be put back together")
        is_flat, whole = name == "router_logits" and parts[0].ndim == 2, []
        for part, (rows, width, _) in zip(parts, self.parts, strict=True):
            part = part.unflatten(0, (len(rows), width)) if is_flat else part
            if name != "pooler_output":
                if part.shape[:-1] != (len(rows), width):
                    raise Unsupported(f"the model's {name} has no value for each token")
                part = functional.pad(part, (0, 0, 0, self._batch.shape[1] - width))
            whole.append(part)
        order = np.concatenate([rows for rows, _, _ in self.parts]).argsort()
        merged = torch.cat(whole).index_select(0, to_device(order, parts[0].device))
        return merged.flatten(0, 1) if is_flat else merged


class _NoCache:
    """Stands for the default cache. With `None`, a later call would silently lose its past."""

    def get_seq_length(self, *_: object, **__: object) -> int:
        raise RuntimeError(
            "compact has split this batch, and left out its cache; pass use_cache=True in the "
            "call whose cache you need"
        )


def _require_support(batch: StackBatch) -> None:
    info = batch.info
    if info.split_obstacle:
        raise Unsupported(info.split_obstacle)
    if info.stable_width is not None and batch.shape[1] > info.stable_width:
        raise Unsupported("the model's RoPE depends on the width of so wide a batch")
    if batch.needs_cache:
        raise Unsupported("the model returns a cache, which can't be put back together")
    if batch.documents is not None:
        raise Unsupported("the rows are packs")


def _ends(marks: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The index after each row's last mark. A row without any mark keeps its whole width."""
    ends: NDArray[np.int64] = marks.shape[1] - marks[:, ::-1].argmax(1)
    return ends


def _sort_arguments(batch: StackBatch) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Sorts the arguments into tensors to cut by row, and values that all parts share."""
    per_row, settings, (rows, width) = {}, {}, batch.shape
    for name, value in batch.arguments_to_use(has_cache=False).items():
        shape: tuple[int, ...] = tuple(value.shape) if isinstance(value, Tensor) else ()
        is_scalar = isinstance(value, Tensor) and not shape
        if value is None or is_scalar or isinstance(value, int | float | str):
            settings[name] = value
        elif name == "position_ids" and shape == (1, width):
            per_row[name] = value.expand(rows, width)
        elif name.endswith(("attention_mask", "position_ids")) and len(shape) != 2:
            raise Unsupported(f"the model's {name} does not have one value for each token")
        elif shape[:2] == (rows, width) or (name in _CONTEXT and shape[:1] == (rows,)):
            per_row[name] = value
        elif shape and name not in parameters_of(batch.stack) and "cu_seq" not in name:
            # A column for the loss, such as a reward's margin, which `**kwargs` swallows.
            settings[name] = value
        else:
            raise Unsupported(f"the model gets {name}, which has no value for each token")
    return per_row, settings
