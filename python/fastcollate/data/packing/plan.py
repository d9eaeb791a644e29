"""Which rows share a pack."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastcollate import _native
from fastcollate.base.arguments import bounded


@dataclass(frozen=True, eq=False)
class PackingPlan:
    """The packs that `plan_packing` chose. Iterating gives each pack's row indices.

    Attributes:
        indices: Every row's index once, pack after pack.
        offsets: Pack `i` holds the rows `indices[offsets[i]:offsets[i + 1]]`.
        efficiency: The share of the packs' capacity that tokens fill; 1.0 if there is no pack.

    Example:
        >>> plan = plan_packing([5, 3, 4, 2], capacity=8)
        >>> plan.indices.tolist(), plan.offsets.tolist()
        ([0, 1, 2, 3], [0, 2, 4])
        >>> len(plan), plan.efficiency
        (2, 0.875)
    """

    indices: NDArray[np.int64]
    offsets: NDArray[np.int64]
    efficiency: float

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        return (self.indices[start:end] for start, end in pairwise(self.offsets))


def plan_packing(lengths: ArrayLike, capacity: int) -> PackingPlan:
    """Groups rows into few packs of at most `capacity` tokens.

    Every row is placed exactly once, in no more packs than best-fit decreasing would use. The
    same lengths always give the same plan.

    Args:
        lengths: The number of tokens in each row, as a sequence, an array or a CPU tensor.
        capacity: The most tokens in one pack, from 1 to 2**31 - 1.

    Raises:
        ValueError: A length is negative, above `capacity` or not a whole number.

    Example:
        >>> [pack.tolist() for pack in plan_packing([5, 3, 4, 2], capacity=8)]
        [[0, 1], [2, 3]]
    """
    capacity = bounded("capacity", capacity, 1, bits=31)
    indices, offsets, tokens = _native.plan_packs(_readable(lengths), capacity)
    packs = len(offsets) - 1
    return PackingPlan(indices, offsets, tokens / (packs * capacity) if packs else 1.0)


def _readable(lengths: object) -> NDArray[np.int64] | Sequence[object]:
    """`lengths` as an int64 array if that changes no value; otherwise items for Rust to check."""
    if not hasattr(lengths, "__array__"):
        if isinstance(lengths, Sequence):
            return lengths
        raise ValueError(f"lengths is a {type(lengths).__name__}; give a list or an array")
    array = np.asanyarray(lengths)
    if array.ndim != 1:
        raise ValueError(f"lengths has the shape {array.shape}; give one number for each row")
    if not hasattr(array, "mask") and array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            whole = np.require(array, np.int64, ["C", "A"])
        if np.can_cast(array.dtype, np.int64) or np.array_equal(whole, array):
            return whole
    items: list[object] = array.tolist()
    return items
