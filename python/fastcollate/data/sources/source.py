"""The interface that `Loader` needs from a map-style dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from fastcollate.base.protocols import Row

# Row indices, or a count for each row.
Numbers = NDArray[np.int64]


class TokenColumn(NamedTuple):
    """Where a row has tokens to count."""

    # `("input_ids",)`, or `("passage", "input_ids")` inside a nested mapping.
    path: tuple[str, ...]
    # Whether a cell is several sequences, as with choices or hard negatives.
    has_several_sequences: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.path)


class Lengths(NamedTuple):
    """For each row, the tokens in its longest sequence, and how many sequences it has."""

    longest: Numbers
    sequences: Numbers | int = 1


class Identity(TypedDict):
    """Digests that are the same for the same rows in any container. `None` is unknown."""

    # A hash of a few rows, and a checksum of the lengths of all.
    sample: str | None
    lengths: int | None


class Source(Protocol):
    """A map-style dataset, as `Loader` reads it.

    Our own datasets return a source from `_as_source(fields)`. `source_of` wraps all others.
    """

    def __len__(self) -> int: ...

    def take(self, numbers: Numbers) -> list[Row]:
        """The rows at these indices, in a form that a collator takes."""

    def lengths(self, columns: Sequence[TokenColumn]) -> list[Lengths]:
        """Measures all `columns` in one pass. A cell that holds no tokens is a `RowError`."""

    def identity(self, ids: str) -> Identity:
        """Digests by which a saved state recognises the data. `ids` names the column of tokens."""
