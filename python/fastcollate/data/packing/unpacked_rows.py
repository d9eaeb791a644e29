"""The rows to pack: their lengths, and which columns have one value per token."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.base import known_columns
from fastcollate.base.errors import RowError
from fastcollate.collators.inputs.arrow_tables import is_list

_TOKEN_COLUMNS = {"labels", *known_columns.names("Tokenizer", "LossMask", "PerToken")}


class UnpackedRows:
    """An Arrow table, checked and read in place.

    Args:
        order: Each row's index in the table, if the rows are a selection or a shuffle of it.
        earlier: If a stream had rows before these: whether each column that had values in them
            is per token.
    """

    def __init__(
        self,
        table: pa.Table,
        order: NDArray[np.int64] | None = None,
        earlier: Mapping[str, bool] | None = None,
    ) -> None:
        self.table = table
        self._order = order
        # One column at a time: a table whose columns are chunked differently would be split into
        # many tiny record batches.
        self._columns = {
            name: _native.ArrowColumn(table.select([name])) for name in table.column_names
        }
        lists = [field.name for field in table.schema if is_list(field.type)]
        self.ids = _ids_column(table.schema, lists)
        lengths = self._columns[self.ids].lengths()
        # The tokens in the whole table, even in rows that `order` omits. A null row's -1 counts as
        # 0.
        self.table_tokens = int(lengths.sum()) + table[self.ids].null_count
        self.lengths = self._in_order(lengths)
        if (nulls := np.flatnonzero(self.lengths < 0)).size:
            raise RowError("found None for the tokens; filter such rows out", nulls[0], self.ids)
        # In a window where a per-token column is all None, it has no list type.
        lists += [name for name, is_per_token in (earlier or {}).items() if is_per_token]
        lists = [name for name in lists if name not in known_columns.MEDIA]
        self.per_token = [
            name
            for name in table.column_names
            if name == self.ids or (name in lists and self._is_per_token(name, earlier))
        ]

    def take_rows(self, name: str, rows: NDArray[np.int64]) -> pa.Array:
        return pa.array(self._columns[name].take_rows(self._in_table(rows)))

    def has_entries(self, name: str, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        cells = self.table[name]
        found = (
            pc.list_value_length(cells).fill_null(0) if is_list(cells.type) else cells.is_valid()
        )
        return np.asarray(found, bool)[self._in_table(rows)]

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

    def _is_per_token(self, name: str, earlier: Mapping[str, bool] | None) -> bool:
        was_per_token = None if earlier is None else earlier.get(name)
        if was_per_token is False and name not in _TOKEN_COLUMNS:
            return False
        lengths = self._in_order(self._columns[name].lengths())
        if (differing := np.flatnonzero(lengths != self.lengths)).size:
            # A list of tags matches the tokens by chance now and then, but not in most rows.
            if not was_per_token and name not in _TOKEN_COLUMNS:
                has_tokens = self.lengths > 0
                if 2 * np.count_nonzero(has_tokens[differing]) >= np.count_nonzero(has_tokens):
                    return False
            row = differing[0]
            found = "None" if lengths[row] < 0 else f"{lengths[row]} values"
            remedy = "align them, or remove the column"
            raise RowError(f"{found} for {self.lengths[row]} {self.ids}; {remedy}", row, name)
        if earlier is not None and not was_per_token:
            raise RowError(
                "a value for each token, but earlier rows of the stream had no list there, and are "
                "packed already; give every row a value for each token, or remove the column",
                0,
                name,
            )
        return True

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
