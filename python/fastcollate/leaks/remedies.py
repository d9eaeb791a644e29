"""Tries the known remedies on a batch that fails, so that the advice is advice that works."""

from __future__ import annotations

from itertools import combinations
from typing import Any, NamedTuple

from fastcollate.leaks.probe import Probe

_HOPELESS = (
    "No positions, mask or cache setting that was tried made the packed documents match. "
    "Pad this model's rows instead of packing them."
)


class Remedy(NamedTuple):
    advice: str
    # Inputs to set. `None` removes one.
    changes: dict[str, Any]


def find(probe: Probe, first_position: int, lost_lengths: bool) -> list[str]:
    """The fewest changes that make each document's output what it is alone."""
    positions = {"position_ids": probe.positions(first_position)}
    needed, optional = [], []
    # Every other remedy is built on boundaries, so these come first even where a mask would do.
    if not probe.has_positions(None):
        needed.append(Remedy(_about_boundaries(lost_lengths, first_position), positions))
    elif not probe.has_positions(first_position):
        advice = f"This model counts positions from {first_position}: pass position_ids_start="
        optional.append(Remedy(f"{advice}{first_position} to the collator.", positions))
    if probe.inputs.get("attention_mask") is not None:
        advice = "Leave this attention_mask out of the batch: it overrides the boundaries."
        optional.append(Remedy(advice, {"attention_mask": None}))
    advice = "Set model.config.use_cache = False: with a cache, the model ignores the boundaries."
    optional.append(Remedy(advice, {"use_cache": False}))
    is_causal = probe.is_causal()
    kind = "causal" if is_causal else "bidirectional"
    advice = f"Use fastcollate.DataCollatorWithFlattening(block_mask={kind!r})."
    optional.append(Remedy(advice, {"attention_mask": probe.block_mask(is_causal)}))

    # A block mask is quadratic in the width, so it is the last resort.
    for last in ([], optional[-1:]):
        for size in range(len(optional)):
            for chosen in combinations(optional[:-1], size):
                remedies = [*needed, *chosen, *last]
                if remedies and _works(probe, remedies):
                    return [remedy.advice for remedy in remedies]
    return [_HOPELESS]


def _about_boundaries(lost_lengths: bool, first_position: int) -> str:
    start = f"position_ids_start={first_position}" if first_position else ""
    collator = f"fastcollate.DataCollatorWithFlattening({start})"
    if lost_lengths:
        return (
            "The trainer drops 'seq_lengths' before the collator sees it: "
            f"pack with pack_dataset(..., position_ids=True), and collate with {collator}."
        )
    return (
        "The batch has no position_ids that restart with each document: "
        f"collate with {collator}, which reads them from 'seq_lengths' or 'position_ids'."
    )


def _works(probe: Probe, remedies: list[Remedy]) -> bool:
    inputs = dict(probe.inputs)
    for remedy in remedies:
        inputs |= remedy.changes
    try:
        influence, difference = probe.measure({k: v for k, v in inputs.items() if v is not None})
    except (TypeError, ValueError, RuntimeError, IndexError):
        # The model does not take such an input.
        return False
    return influence <= probe.leak_tolerance and difference <= probe.tolerance
