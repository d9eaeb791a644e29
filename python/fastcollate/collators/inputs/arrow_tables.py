"""Reads Arrow tables and datasets in place, and decides which of them allow that."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.module_names import is_ours
from fastcollate.base.protocols import ArrowTable, Cell, Row
from fastcollate.collators.inputs.arrow_rows import ArrowRows, InPlace, row_numbers

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset

# The `datasets` formats whose rows the extension can reproduce, each with its framework.
_FORMATS = {None: None, "python": None, "torch": "pt", "numpy": "np"}
_FETCHING = {"__getitem__", "__getitems__", "_getitem", "__len__"}


def is_arrow(data: object) -> TypeGuard[ArrowTable]:
    return hasattr(type(data), "__arrow_c_stream__") or hasattr(type(data), "__arrow_c_array__")


def is_dataset(data: object) -> TypeGuard[Dataset]:
    """Whether it is a `datasets.Dataset`, without importing that library."""
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ()))


def fetches_in_its_own_way(dataset: Dataset) -> bool:
    """Whether a user's subclass of `Dataset` may give other rows than those in its table."""
    return any(
        not (is_ours(kind) or kind.__module__.startswith("datasets."))
        and _FETCHING & vars(kind).keys()
        for kind in type(dataset).__mro__
    )


def arrow_source(data: object) -> ArrowSource | None:
    """Opens an Arrow table, or a dataset that returns its rows as stored; otherwise `None`.

    >>> from datasets import Dataset
    >>> data = Dataset.from_dict({"input_ids": [[7, 8], [9]]})
    >>> arrow_source(data).lengths("input_ids").tolist()
    [2, 1]
    >>> arrow_source(data.with_transform(dict)) is None
    True
    """
    if is_dataset(data):
        form = data.format
        is_mixed = form["output_all_columns"] and form["type"] is not None
        is_stored = form["type"] in _FORMATS and not form["format_kwargs"] and not is_mixed
        return DatasetSource(data) if is_stored and not fetches_in_its_own_way(data) else None
    return ArrowSource(data) if is_arrow(data) else None


def in_place(batch: object) -> InPlace | None:
    """What the extension needs to read a batch in place; `None` if it is not Arrow.

    >>> import pyarrow as pa
    >>> in_place(pa.table({"input_ids": [[7]]})) is None, in_place([{"input_ids": [7]}]) is None
    (False, True)
    """
    if isinstance(batch, ArrowRows):
        return batch.in_place()
    if is_arrow(batch):
        source = ArrowSource(batch)
        return source.take(range(len(source))).in_place()
    # `TokenRows` defines this. Its subclasses may give other rows, so they don't inherit it.
    own = vars(type(batch)).get("_in_place")
    return own(batch) if own else None


class ArrowSource:
    """An Arrow table, opened once so that our collators can read any of its rows in place.

    >>> import pyarrow as pa
    >>> source = ArrowSource(pa.table({"input_ids": [[7, 8], [9], [5]]}))
    >>> DataCollatorWithPadding(tokenizer, return_tensors="np")(source.take([2, 0])).input_ids
    array([[5, 0],
           [7, 8]])
    """

    def __init__(self, table: ArrowTable) -> None:
        import pyarrow as pa

        self._open(table if isinstance(table, pa.Table) else pa.table(table), None, None)

    def _open(
        self, table: pa.Table, order: NDArray[np.int64] | None, framework: str | None
    ) -> None:
        names = table.column_names
        if len(set(names)) < len(names):
            raise ValueError(f"the table has two columns of one name: {names}")
        numeric = [field.name for field in table.schema if _is_numeric(field.type, framework)]
        self._table, self._order = table, order
        self._numbers = _native.ArrowNumbers(table.select(numeric), framework)
        self._positions = {name: numeric.index(name) if name in numeric else None for name in names}
        self._others = [name for name in names if name not in numeric]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._table,)

    def __len__(self) -> int:
        return len(self._table if self._order is None else self._order)

    def take(self, numbers: ArrayLike) -> ArrowRows:
        """The rows at these indices, as a batch for any collator. Nothing is read yet."""
        return ArrowRows(self, row_numbers(numbers, len(self)))

    def lengths(self, column: str) -> NDArray[np.int64]:
        """The length of each row's list, from the offsets alone."""
        import pyarrow.compute as pc

        if column not in self._positions:
            raise RowError(f"missing; the rows have {list(self._positions)}", None, column)
        if not is_list(kind := self._table.schema.field(column).type):
            raise RowError(f"expected lists, found {kind}", None, column)
        stored = pc.list_value_length(self._table.column(column)).fill_null(-1).to_numpy()
        lengths: NDArray[np.int64] = stored if self._order is None else stored[self._order]
        if (lengths < 0).any():
            raise RowError("None, not a list", int(lengths.argmin()), column)
        return lengths.astype(np.int64)

    def in_place(self, numbers: NDArray[np.int64]) -> InPlace:
        """What the extension needs to read these rows. Only non-numeric columns are copied."""
        others = self._objects(numbers) if self._others else {}
        columns = [
            (name, others[name] if at is None else at) for name, at in self._positions.items()
        ]
        return self._numbers, self._stored(numbers), columns

    def rows(self, numbers: NDArray[np.int64]) -> list[Row]:
        """These rows as Python objects."""
        return [self._table.slice(row, 1).to_pylist()[0] for row in numbers.tolist()]

    def _stored(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return numbers if self._order is None else self._order[numbers]

    def _objects(self, numbers: NDArray[np.int64]) -> dict[str, list[Cell]]:
        # One cell at a time, since pyarrow's `take` first joins all the chunks of a column.
        rows = self._stored(numbers).tolist()
        columns = {name: self._table.column(name) for name in self._others}
        return {name: [column[row].as_py() for row in rows] for name, column in columns.items()}


class DatasetSource(ArrowSource):
    def __init__(self, dataset: Dataset) -> None:
        import datasets

        form, indices = dataset.format, dataset._indices
        names = dataset.column_names
        if not form["output_all_columns"]:
            names = [name for name in names if name in form["columns"]]
        order = None if indices is None else indices.column(0).to_numpy().astype(np.int64)
        self._open(dataset.data.table.select(names), order, _FORMATS[form["type"]])
        self._dataset = plain(dataset)
        text = [datasets.Value("string"), datasets.Value("large_string")]
        is_text = all(dataset.features[name] in text for name in self._others)
        # Images, dates and the like are decoded by the dataset itself.
        self._decoder = None if is_text else self._dataset.select_columns(self._others)

    def __reduce__(self) -> tuple[Any, ...]:
        return arrow_source, (self._dataset,)

    def rows(self, numbers: NDArray[np.int64]) -> list[Row]:
        return list(self._dataset.__getitems__(numbers.tolist()))

    def _objects(self, numbers: NDArray[np.int64]) -> dict[str, list[Cell]]:
        if self._decoder is None:
            return super()._objects(numbers)
        return {name: list(cells) for name, cells in self._decoder[numbers.tolist()].items()}


def plain(dataset: Dataset) -> Dataset:
    """A shallow copy as a plain `datasets.Dataset`, unaffected by later calls of `set_format`."""
    import datasets

    copy = datasets.Dataset.__new__(datasets.Dataset)
    vars(copy).update(attributes(dataset))
    return copy


def attributes(dataset: Dataset) -> dict[str, Any]:
    """A dataset's attributes, without the source that `zero_copy` keeps among them."""
    return {name: value for name, value in vars(dataset).items() if name != "_opened"}


def is_list(kind: pa.DataType) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_numeric(kind: pa.DataType, framework: str | None) -> bool:
    from pyarrow import types

    if is_list(kind):
        return _is_numeric(kind.value_type, framework)
    # A formatted dataset rounds other floats to float32, so the dataset itself must read those.
    is_float = types.is_floating(kind) if framework is None else types.is_float32(kind)
    return bool(is_float or types.is_integer(kind) or types.is_boolean(kind))
