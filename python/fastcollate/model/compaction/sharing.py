"""Chooses a batch's unique tokens: what counts as a shared prefix, and when sharing pays."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fastcollate.model.compaction.calls import StackBatch
from fastcollate.model.compaction.compact_options import NoWaste
from fastcollate.model.compaction.unique_tokens import UniqueTokens

# Gathering and scattering cost about this share of a layer. A lone BOS is not worth sharing either,
# since without shared tokens attention needs no mask and copies no keys.
LEAST_SAVING = 0.02


class Sharing(IntEnum):
    """Which equal prefixes may be computed once."""

    NONE = 0
    SAME_COLUMNS = 1
    # Also prefixes that start in different columns, after left padding or in a pack. This needs a
    # model with relative positions.
    ANY_COLUMNS = 2


def possible_sharing(batch: StackBatch) -> Sharing:
    if not batch.info.is_causal or batch.identity is None:
        return Sharing.NONE
    has_other_positions = (
        batch.positions is None and batch.arguments.get("position_ids") is not None
    )
    is_relative = batch.info.has_relative_positions and not has_other_positions
    return Sharing.ANY_COLUMNS if is_relative else Sharing.SAME_COLUMNS


def shifts(batch: StackBatch, sharing: Sharing) -> NDArray[np.int64] | None:
    """What to subtract from each row's positions so that all start at 0; `None` for no shift."""
    is_masked = batch.arguments.get("attention_mask") is not None
    # What a kernel gives for padding that attends to nothing may depend on its position.
    if sharing < Sharing.ANY_COLUMNS or not is_masked or (batch.kept != batch.real).any():
        return None
    firsts = np.take_along_axis(_positions(batch), batch.real.argmax(1)[:, None], 1)
    is_needless = (firsts == firsts[0]).all() or batch.documents is not None
    has_no_room = (batch.real[:, :1] & (firsts != 0)).any()
    return None if is_needless or has_no_room else firsts


def shifted_positions(batch: StackBatch, shifts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The shifted `position_ids`, with each row's shift stored in its first column.

    RoPE's table then has the rotation that undoes the shift. That column is padding wherever the
    shift is not 0.
    """
    positions = (_positions(batch) - shifts).clip(0)
    positions[:, :1] = shifts
    return positions


def unique_tokens(
    batch: StackBatch, sharing: Sharing, by_documents: bool, least_saving: float
) -> UniqueTokens:
    """Finds the batch's unique tokens. Raises `NoWaste` if that would save too little."""
    documents = batch.documents if by_documents else None
    if sharing:
        tokens = UniqueTokens(batch.kept, documents, _features(batch, sharing, documents))
        if tokens.count > 1 and tokens.shared > least_saving * batch.kept.sum():
            return tokens
    # In packs, the waste is the attention between documents.
    is_full = documents is None and batch.kept.mean() >= 1 - least_saving
    if is_full or batch.kept.sum() < 2:
        raise NoWaste
    return UniqueTokens(batch.kept, documents)


def _positions(batch: StackBatch) -> NDArray[np.int64]:
    columns = np.broadcast_to(np.arange(batch.shape[1]), batch.shape)
    return columns if batch.positions is None else batch.positions


def _features(
    batch: StackBatch, sharing: Sharing, documents: NDArray[np.bool_] | None
) -> NDArray[np.int64]:
    """The values that two tokens must have in common to be shared, besides their prefixes.

    The column is one of them, since sliding windows are measured in columns.
    """
    assert batch.identity is not None
    columns = np.broadcast_to(np.arange(batch.shape[1]), batch.shape)
    if sharing == Sharing.ANY_COLUMNS and documents is not None:
        columns = columns - np.maximum.accumulate(columns * documents, 1)
    elif sharing == Sharing.ANY_COLUMNS:
        columns = columns - batch.real.argmax(1)[:, None]
    by_row = shifts(batch, sharing)
    positions = _positions(batch) if by_row is None else _positions(batch) - by_row
    return np.stack([*batch.identity, batch.real, columns, positions], -1, dtype=np.int64)
