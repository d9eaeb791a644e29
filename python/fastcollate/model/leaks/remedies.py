"""Tries the known remedies on batches that fail, so that the advice is advice that works."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.base.protocols import Column, Columns
from fastcollate.model import properties
from fastcollate.model.leaks.probe import REFUSALS, Probe


@dataclass(frozen=True)
class Remedy:
    """Changes to a packed batch that keep its documents apart in one model."""

    # Options of `Packed`.
    layout: Mapping[str, object] = field(default_factory=dict)
    # Settings of the model's config, which its `forward` takes as arguments too.
    settings: Mapping[str, object] = field(default_factory=dict)
    # What turns a block mask into the form that the model takes, where `Packed` has no such form.
    reshape_mask: Callable[[Tensor], Column] | None = None

    def __or__(self, other: Remedy) -> Remedy:
        layout, settings = {**self.layout, **other.layout}, {**self.settings, **other.settings}
        return Remedy(layout, settings, other.reshape_mask or self.reshape_mask)

    def finish(self, batch: Columns) -> Columns:
        """Adds the `settings` and reshapes the mask, in a batch that was collated with `layout`."""
        for name, value in self.settings.items():
            batch[name] = value
        if self.reshape_mask and getattr(batch.get("attention_mask"), "ndim", 0) == 4:
            batch["attention_mask"] = self.reshape_mask(batch["attention_mask"])
        return batch


def _with_three_axes(mask: Tensor) -> Tensor:
    """A 3-D boolean mask, true where a token may attend, for transformers 4's BERT and RoBERTa."""
    return mask[:, 0] == 0


def _by_kind_of_layer(window: int, mask: Tensor) -> dict[str, Tensor]:
    """A full and a sliding mask, for an encoder such as ModernBERT that has layers of both kinds.

    The sliding layers see `window` tokens to each side.
    """
    is_far = mask.new_ones(mask.shape[2:], dtype=torch.bool).triu(window + 1)
    near = mask.masked_fill(is_far | is_far.T, torch.finfo(mask.dtype).min)
    return {"full_attention": mask, "sliding_attention": near}


def find(model: Module, probes: Sequence[Probe]) -> Remedy | None:
    """The fewest changes that make each document's output what it is alone, if there are any."""
    probe, first = probes[0], properties.first_position(model)
    start, optional = Remedy({"position_ids_start": first}), []
    # Every other remedy is built on boundaries, so these come first even where a mask would do.
    needed = Remedy()
    if not probe.has_positions(None):
        needed = Remedy({"return_position_ids": True}) | start
    elif probe.needs_first_position():
        needed = start
    elif not probe.has_positions(first):
        optional.append(start)
    if "attention_mask" in probe.inputs:
        optional.append(Remedy({"block_mask": None}))
    optional.append(Remedy(settings={"use_cache": False}))
    if "seq_idx" not in probe.inputs:
        optional.append(Remedy({"return_seq_idx": True}))

    offsets = Remedy({} if "cu_seq_lens_q" in probe.inputs else {"return_flash_attn_kwargs": True})
    if properties.uses_flash(model):
        # Without offsets, one line may pass where several would leak. A block mask is never tried:
        # flash attention indexes out of bounds with one, which on CUDA ends the process.
        bases = [offsets, Remedy()]
    else:
        optional += [offsets] if offsets.layout else []
        # A block mask is quadratic in the width, so it is the last resort.
        kind = "causal" if probe.is_causal() else "bidirectional"
        mask = {"block_mask": kind, "mask_dtype": properties.mask_dtype(model)}
        bases = [Remedy(), Remedy(mask), Remedy(mask, reshape_mask=_with_three_axes)]
        longest, window = max(one.longest for one in probes), properties.window(model)
        if kind == "bidirectional" and window and longest > window + 1:
            # Before the plain mask, whose error could pass for rounding in half precision.
            bases.insert(1, Remedy(mask, reshape_mask=partial(_by_kind_of_layer, window)))
    for base in bases:
        for size in range(len(optional) + 1):
            for chosen in combinations(optional, size):
                remedy = needed
                for part in (*chosen, base):
                    remedy |= part
                if all(_works(one, remedy) for one in probes):
                    return remedy
    return None


def _works(probe: Probe, remedy: Remedy) -> bool:
    try:
        return probe.matches(remedy.finish(probe.inputs_with(remedy.layout)))
    except REFUSALS:
        return False
