"""The rows to pack: their lengths, and which columns have one value per token."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.errors import RowError
from fastcollate.sources.arrow import is_list

_TOKEN_COLUMNS = frozenset({
    "labels", "attention_mask", "token_type_ids", "special_tokens_mask", "position_ids",
    "offset_mapping", "word_ids", "completion_mask", "assistant_masks",
})  # fmt: skip


class Rows:
    """An Arrow table, checked and read in place.

    Args:
        order: The table's row for each of ours, if they are a selection or a shuffle.
        per_token: The per-token columns, if earlier rows of the same stream settled them.
    """

    def __init__(
        self,
        table: pa.Table,
        order: NDArray[np.int64] | None = None,
        per_token: Collection[str] | None = None,
    ) -> None:
        self.table = table
        self._order = order
        # One at a time: a table whose columns are chunked differently would be cut into shreds.
        self._columns = {
            name: _native.ArrowColumn(table.select([name])) for name in table.column_names
        }
        lists = [field.name for field in table.schema if is_list(field.type)]
        self.ids = _ids_column(table.schema, lists)
        lengths = self._columns[self.ids].lengths()
        # Those of the rows that `order` leaves out too. A null row's -1 counts for none.
        self.table_tokens = int(lengths.sum()) + table[self.ids].null_count
        self.lengths = self._in_order(lengths)
        if (nulls := np.flatnonzero(self.lengths < 0)).size:
            raise RowError("found None for the tokens; filter such rows out", nulls[0], self.ids)
        # In a window where a settled column is all None, it has no list type.
        candidates = [name for name in table.column_names if name in (*lists, *(per_token or ()))]
        self.per_token = [
            name for name in candidates if name == self.ids or self._is_per_token(name, per_token)
        ]

    def take_rows(self, name: str, rows: NDArray[np.int64]) -> pa.Array:
        return pa.array(self._columns[name].take_rows(self._in_table(rows)))

    def take_tokens(
        self,
        name: str,
        rows: NDArray[np.int64],
        starts: NDArray[np.uint64],
        lengths: NDArray[np.uint32],
    ) -> pa.Array:
        """`lengths[i]` values of the row `rows[i]` from `starts[i]` on, all end to end."""
        values = pa.array(self._columns[name].take_tokens(self._in_table(rows), starts, lengths))
        if name == self.ids and values.null_count:
            token = values.is_null().index(True).as_py()
            row = rows[np.searchsorted(np.cumsum(lengths), token, side="right")]
            raise RowError("found None among the tokens; filter such rows out", row, name)
        return values

    def _is_per_token(self, name: str, settled: Collection[str] | None) -> bool:
        if settled is not None and name not in settled:
            if name in _TOKEN_COLUMNS:
                raise RowError(
                    "a list, but the stream's first rows had None or single values there, and were "
                    "packed as such; give every row a value for each token, or remove the column",
                    int(np.argmax(self._in_order(self._columns[name].lengths()) >= 0)),
                    name,
                )
            return False
        lengths = self._in_order(self._columns[name].lengths())
        differing = np.flatnonzero(lengths != self.lengths)
        if not differing.size:
            return True
        # A list of tags matches the tokens by chance now and then, but not in most rows.
        if settled is None and name not in _TOKEN_COLUMNS:
            has_tokens = self.lengths > 0
            if 2 * np.count_nonzero(has_tokens[differing]) >= np.count_nonzero(has_tokens):
                return False
        row = differing[0]
        found = "None" if lengths[row] < 0 else f"{lengths[row]} values"
        problem = f"{found} for {self.lengths[row]} {self.ids}; align them, or remove the column"
        raise RowError(problem, row, name)

    def _in_order(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        return lengths if self._order is None else lengths[self._order]

    def _in_table(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return rows if self._order is None else self._order[rows]


def _ids_column(schema: pa.Schema, lists: list[str]) -> str:
    """The column whose lengths are the rows' lengths."""
    if "input_ids" not in schema.names and not lists:
        raise ValueError(f"none of the columns {schema.names} holds lists; tokenize the rows first")
    name = "input_ids" if "input_ids" in schema.names else lists[0]
    kind = schema.field(name).type
    if name not in lists or (name == "input_ids" and is_list(kind.value_type)):
        raise RowError(f"found {kind}; give each row one flat list of tokens", None, name)
    if name != "input_ids" and pa.types.is_struct(kind.value_type):
        raise ValueError(
            f"there is no 'input_ids', and {name!r} is {kind}; tokenize the rows first"
        )
    return name
