"""Which rows share a batch in an epoch, before the batches are dealt to ranks."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.base.protocols import Array
from fastcollate.collators.shared.draws import key_of
from fastcollate.data.loader.settings import Settings
from fastcollate.data.shuffling import permutation
from fastcollate.data.sources.source import Numbers

_ROWS, _GROUPS = 0, 1
# Sizes that agree in this many leading bits, which is to within 3 to 6%, count as one.
_BITS = 5


@dataclass(frozen=True, eq=False)
class RowGroups:
    """Group `i` holds `rows[offsets[i]:offsets[i + 1]]`. Rows after the last were dropped."""

    rows: Numbers
    offsets: Numbers

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> Numbers:
        return self.rows[self.offsets.item(number) : self.offsets.item(number + 1)]

    @cached_property
    def checksum(self) -> int:
        rows, offsets = (np.ascontiguousarray(part, "<i8") for part in (self.rows, self.offsets))
        return zlib.crc32(offsets.data, zlib.crc32(rows.data))

    def reordered(self, order: Numbers) -> RowGroups:
        sizes = np.diff(self.offsets)[order]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        sources = np.repeat(self.offsets[order] - offsets[:-1], sizes)
        sources += np.arange(len(sources))
        rows, dropped = self.rows[sources], self.rows[self.offsets[-1] :]
        return RowGroups(np.concatenate([rows, dropped]) if len(dropped) else rows, offsets)

    def reduced(self, how: np.ufunc, values: Array) -> Array:
        """Reduces `values`, which has one entry for each row, to one entry for each group."""
        reduced: Array = how.reduceat(values[self.rows[: self.offsets[-1]]], self.offsets[:-1])
        return reduced


def group(
    count: int, sizes: Numbers | None, settings: Settings, epoch: int, window: int = 0
) -> RowGroups:
    """Groups `count` rows into an epoch's batches.

    `sizes` has each row's length for `pack`, and its padded width for `max_tokens`. The number of
    batches depends on the sizes alone, so it is the same in every epoch. Each `window` of a stream
    is shuffled differently.
    """
    if sizes is None or count == 0:
        rows = _order(count, settings, epoch, 2 * window + _ROWS)
        return RowGroups(rows, _cuts(count, settings.batch_size or count or 1, settings.drop_last))
    return in_batches(units(sizes, settings, epoch, window), settings)


def units(sizes: Numbers, settings: Settings, epoch: int, window: int) -> RowGroups:
    """Groups rows into *units*: batches within `max_tokens`, or single packs."""
    rows = _order(len(sizes), settings, epoch, 2 * window + _ROWS)
    if settings.max_tokens is not None:
        found = _fill_batches(rows, sizes, settings.max_tokens, settings.batch_size or len(sizes))
    else:
        assert settings.pack is not None
        key = key_of("repack", settings.seed, epoch, window) if settings.repack else None
        indices, offsets, _ = _native.plan_packs(sizes[rows], settings.pack, key)
        found = RowGroups(rows[indices], offsets)
    return found.reordered(_order(len(found), settings, epoch, 2 * window + _GROUPS))


def in_batches(units: RowGroups, settings: Settings) -> RowGroups:
    if settings.pack is None:
        return units
    cuts = _cuts(len(units), settings.batch_size or 1, settings.drop_last)
    return RowGroups(units.rows, units.offsets[cuts])


def _order(size: int, settings: Settings, epoch: int, purpose: int) -> Numbers:
    if settings.shuffle:
        return permutation(size, settings.seed, epoch, purpose)
    return np.arange(size, dtype=np.int64)


def _cuts(count: int, size: int, drop_last: bool) -> Numbers:
    cuts = np.arange(count // size + 1, dtype=np.int64) * size
    return cuts if drop_last or cuts[-1] == count else np.append(cuts, count)


def width_classes(
    widths: Numbers, budget: int, most_rows: int
) -> tuple[NDArray[np.uint16], Numbers, Numbers]:
    """Sorts rows into classes of similar width, numbered from the widest.

    Returns each row's class, the number of rows in each class, and how many of each fit in a batch.
    """
    counts = np.bincount(widths)
    present = np.flatnonzero(counts)[::-1]
    fitting = np.minimum(budget // np.maximum(present, 1), most_rows)
    # Rows in a class have about the same width. Where batches are small, exactly the same number of
    # them must also fit in a batch.
    marks = np.stack([_rough(present), np.minimum(fitting, 2**_BITS)])
    is_first = np.concatenate([[True], np.diff(marks).any(axis=0)])
    firsts = np.flatnonzero(is_first)
    # There are at most a few hundred classes, and NumPy's stable sort of 16 bits is a radix sort.
    class_of = np.zeros(len(counts), np.uint16)
    class_of[present] = np.cumsum(is_first) - 1
    return class_of[widths], np.add.reduceat(counts[present], firsts), fitting[firsts]


def _fill_batches(rows: Numbers, widths: Numbers, budget: int, most_rows: int) -> RowGroups:
    """Sorts the rows by class, and fills batches in that order.

    Within a class the rows keep their random order. An exact sort would leave a row the same
    neighbours in every epoch, unless many rows had just its length.
    """
    classes, counts, fitting = width_classes(widths, budget, most_rows)
    rows = rows[np.argsort(classes[rows], kind="stable")]
    starts, start = [], 0
    for end, size in zip(np.cumsum(counts).tolist(), fitting.tolist(), strict=True):
        # A class's last batch fills up with the narrower rows that follow.
        starts.append(np.arange(start, end, size, dtype=np.int64))
        start += len(starts[-1]) * size
    return RowGroups(rows, np.concatenate([*starts, [len(rows)]]))


def _rough(sizes: Numbers) -> Numbers:
    dropped = np.maximum(np.frexp(sizes)[1] - _BITS, 0)
    rough: Numbers = sizes >> dropped << dropped
    return rough
