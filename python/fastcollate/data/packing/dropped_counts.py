"""Counts what packing leaves out, and says so."""

from __future__ import annotations

from dataclasses import astuple, dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastcollate.base.errors import warn
from fastcollate.base.known_columns import PAD_VALUES, names
from fastcollate.data.packing.pack_settings import PackSettings
from fastcollate.data.packing.unpacked_rows import UnpackedRows

# The value by which each column takes a token out of the loss.
_NOT_TRAINED = {name: PAD_VALUES[name] for name in ("labels", "shift_labels", *names("LossMask"))}
# Few enough to stay in the CPU's cache.
_TOKENS_AT_A_TIME = 1 << 17


@dataclass(frozen=True)
class DroppedCounts:
    rows: int = 0
    cut_rows: int = 0
    cut_tokens: int = 0
    unlabelled_rows: int = 0
    # Rows with no tokens. They count only if they have other columns, whose values are then lost.
    empty_rows: int = 0

    @classmethod
    def of(cls, rows: UnpackedRows, settings: PackSettings) -> DroppedCounts:
        lengths, kept = rows.lengths, settings.seq_length
        has_other_values = len(rows.per_token) < rows.table.num_columns
        empty = int(np.count_nonzero(lengths == 0)) if has_other_values else 0
        if settings.strategy != "bfd":
            return cls(len(lengths), empty_rows=empty)
        cut = np.flatnonzero(lengths > kept)
        tokens = int((lengths[cut] - kept).sum())
        return cls(len(lengths), len(cut), tokens, _count_unlabelled(rows, cut, kept), empty)

    def __add__(self, other: DroppedCounts) -> DroppedCounts:
        return DroppedCounts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def warn(self, settings: PackSettings, *, so_far: bool = False) -> None:
        among = f"of {self.rows:,} rows" + (" so far" if so_far else "")
        if self.cut_rows:
            warn(
                f"pack_dataset cut {self.cut_rows:,} {among} to seq_length={settings.seq_length}, "
                f"which lost {self.cut_tokens:,} tokens and left {self.unlabelled_rows:,} of them "
                'with no label; raise seq_length, or keep every token with strategy="bfd_split"'
            )
        if self.empty_rows:
            warn(
                f"pack_dataset dropped {self.empty_rows:,} {among} that have no tokens, and with "
                "them their other columns; filter such rows out first"
            )


def _count_unlabelled(rows: UnpackedRows, cut: NDArray[np.int64], kept: int) -> int:
    """How many of the rows `cut` have nothing to train on in their first `kept` tokens."""
    deciding = [
        name
        for name in _NOT_TRAINED
        if name in rows.per_token and pa.types.is_primitive(rows.table[name].type.value_type)
    ]
    if not deciding:
        return 0
    count = 0
    step = max(1, _TOKENS_AT_A_TIME // kept)
    for first in range(0, len(cut), step):
        some = cut[first : first + step]
        starts, lengths = np.zeros(len(some), np.uint64), np.full(len(some), kept, np.uint32)
        trained = np.ones(len(some) * kept, np.bool_)
        for name in deciding:
            values = rows.take_tokens(name, some, starts, lengths)
            trained &= values.to_numpy(zero_copy_only=False) != _NOT_TRAINED[name]
        count += int(np.count_nonzero(~trained.reshape(-1, kept).any(axis=1)))
    return count
