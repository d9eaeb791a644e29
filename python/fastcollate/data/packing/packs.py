"""Plans the packs of some rows, and builds them as Arrow record batches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.known_columns import MEDIA
from fastcollate.data.packing.pack_settings import PackSettings
from fastcollate.data.packing.unpacked_rows import UnpackedRows

# The rough size of one record batch, which is also the work between two chances for Ctrl-C. Batches
# that stay in memory are large, so that huge pages can back them. Batches written to a file are
# just large enough to hide Python's overhead, and reuse one another's memory.
KEPT_BATCH_BYTES = 128 << 20
WRITTEN_BATCH_BYTES = 16 << 20
# The memory that copying takes for each piece, beside its values.
_PIECE_BYTES = 64


class Packs:
    """The planned packs, in O(rows) memory. No token is copied until `batches` is iterated."""

    def __init__(self, rows: UnpackedRows, settings: PackSettings) -> None:
        if "seq_lengths" in rows.table.column_names:
            raise RowError(
                "the rows are packs already, and would lose their boundaries; "
                "pack the original rows, or remove the column",
                column="seq_lengths",
            )
        if settings.position_ids and "position_ids" in rows.table.column_names:
            raise RowError(
                "position_ids=True would overwrite it; "
                "remove the column, or leave the option off to pack it as it is",
                column="position_ids",
            )
        self._source = rows
        self._settings = settings
        self._rows, self._starts, self._lengths, self._offsets = _native.plan_pieces(
            rows.lengths.view(np.uint64), settings.seq_length, settings.strategy
        )
        self._refuse_cut_media()

    def _refuse_cut_media(self) -> None:
        """Raises if a row with images would be cut.

        Each piece of the row would get all of its images, and only some of their tokens.
        """
        for name in sorted(MEDIA.intersection(self._source.table.column_names)):
            rows = np.unique(self._rows[self._lengths != self._source.lengths[self._rows]])
            if len(rows := rows[self._source.has_entries(name, rows)]):
                raise RowError(
                    f"the row would be cut, and so would the tokens of its images; use "
                    f'strategy="bfd", and leave out rows longer than {self._settings.seq_length}',
                    rows[0],
                    name,
                )

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def schema(self) -> pa.Schema:
        return self._batch(0, 0).schema

    def batches(self, *, to_file: bool = False) -> Iterator[pa.RecordBatch]:
        step = self._packs_in(WRITTEN_BATCH_BYTES if to_file else KEPT_BATCH_BYTES)
        for first in range(0, len(self), step):
            yield self._batch(first, min(first + step, len(self)))

    def _packs_in(self, batch_bytes: int) -> int:
        source, table = self._source, self._source.table
        if not len(self):
            return 1
        tokens, pieces = int(self._lengths.sum(dtype=np.int64)), len(self._rows)
        size = _PIECE_BYTES * pieces + 4 * tokens * self._settings.position_ids
        for name in table.column_names:
            share = (
                tokens / source.table_tokens
                if name in source.per_token
                else pieces / table.num_rows
            )
            size += table[name].nbytes * share
        # A list array counts its items in 32 bits.
        most = (2**31 - 1) // min(self._settings.seq_length, tokens)
        return max(1, min(int(batch_bytes * len(self) / size), most))

    def _batch(self, first: int, end: int) -> pa.RecordBatch:
        source = self._source
        pieces = slice(self._offsets[first], self._offsets[end])
        rows, starts, lengths = self._rows[pieces], self._starts[pieces], self._lengths[pieces]
        piece_offsets = self._offsets[first : end + 1] - pieces.start
        token_offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))[piece_offsets]

        columns = {}
        for field in source.table.schema:
            if field.name in source.per_token:
                tokens = source.take_tokens(field.name, rows, starts, lengths)
                large = pa.types.is_large_list(field.type)
                columns[field.name] = _lists(token_offsets, tokens, large=large)
            else:
                columns[field.name] = _lists(piece_offsets, source.take_rows(field.name, rows))
        if "seq_lengths" in self._settings.added_columns:
            # As in trl, `seq_lengths` has the same dtype as the offsets of the ids.
            dtype = np.int64 if pa.types.is_large_list(columns[source.ids].type) else np.int32
            columns["seq_lengths"] = _lists(piece_offsets, pa.array(lengths.astype(dtype)))
        if self._settings.position_ids:
            positions = pa.array(_native.pack_positions(lengths))
            columns["position_ids"] = _lists(token_offsets, positions)
        return pa.RecordBatch.from_pydict(columns)


def _lists(offsets: NDArray[np.int64], values: pa.Array, *, large: bool = False) -> pa.Array:
    if large:
        return pa.LargeListArray.from_arrays(offsets, values)
    return pa.ListArray.from_arrays(offsets.astype(np.int32), values)
