"""Collects an evaluation's outputs from every rank."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastcollate import _native, frameworks
from fastcollate.base.errors import RowError
from fastcollate.base.known_columns import IGNORE, PAD_VALUES, are_labels, names
from fastcollate.base.protocols import Array, Column, Columns, PadValues
from fastcollate.base.ranks import distributed_if_initialized
from fastcollate.collators.inputs.row_fields import fields_of, is_series, snapshot

_USUAL_PADS = {name: PAD_VALUES[name] for name in names("Labels", "PerToken")}


class RankColumn(NamedTuple):
    """One rank's part of a column, in the form that is sent to the other ranks."""

    # "pt", "np" or "list".
    container: str
    # The name of a tensor's dtype, which NumPy may lack.
    dtype: str
    # An array or a list for each step.
    steps: list[Column]

    def describe(self) -> str:
        if self.container == "list":
            return "a list"
        kind = "tensors" if self.container == "pt" else "arrays"
        return f"{self.steps[0].ndim}-D {kind} of {self.dtype}"


def gather(
    outputs: Iterable[Mapping[str, Column]],
    *,
    by: str | None = None,
    pad_values: PadValues | None = None,
) -> Columns:
    """Joins every rank's per-step outputs into one dict, and returns it on every rank.

    Tensors come back on the CPU. Columns of different widths are padded on the right: with their
    entry in `pad_values`, else labels with -100 and others with 0. With `by`, the rows are sorted
    by that column, and only the first of each value is kept, which drops a distributed sampler's
    repeats. Without it they come rank by rank.

    >>> steps = [
    ...     {"index": np.array([1]), "tokens": np.array([[7, 8]]), "text": ["b"]},
    ...     {"index": np.array([0, 1]), "tokens": np.array([[9], [7]]), "text": ["a", "b"]},
    ... ]
    >>> whole = gather(steps, by="index")
    >>> whole["tokens"].tolist(), whole["text"]
    ([[9, 0], [7, 8]], ['a', 'b'])
    """
    # A rank that raised alone would leave the others waiting, so its error is sent to them instead.
    part: dict[str, RankColumn] | str
    cause = None
    try:
        part = _read(outputs)
    except Exception as error:
        part, cause = str(error) if isinstance(error, ValueError) else repr(error), error
    columns = _merge(_exchange(part, cause))
    whole = {name: _join(name, column, pad_values or {}) for name, column in columns.items()}
    if by is not None and whole:
        order = _order(by, whole)
        whole = {
            name: [cells[row] for row in order] if isinstance(cells, list) else cells[order]
            for name, cells in whole.items()
        }
    for name, column in columns.items():
        if column.container == "pt":
            whole[name] = _as_tensor(whole[name], column.dtype)
    return whole


def _read(outputs: Iterable[Mapping[str, Column]]) -> dict[str, RankColumn]:
    steps = []
    for number, step in enumerate(outputs):
        if not (isinstance(step, Mapping) or is_series(step)):
            raise ValueError(f"step {number}: expected a dict, found a {type(step).__name__}")
        given = fields_of(step) or {}
        columns = {name: _read_cells(number, name, cells) for name, cells in given.items()}
        counts = {name: len(column.steps[0]) for name, column in columns.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"step {number}: the columns differ in their number of rows: {counts}")
        if any(counts.values()):
            steps.append((f"step {number}", columns))
    return _merge(steps)


def _read_cells(step: int, name: str, cells: Column) -> RankColumn:
    torch = sys.modules.get("torch")
    # Every step is copied, since a generator of steps may fill one list or array again and again.
    if isinstance(cells, list | tuple):
        return RankColumn("list", "", [snapshot(list(cells))])
    if getattr(cells, "ndim", 0) == 0:
        raise ValueError(
            f"step {step}, column {name!r}: a single {type(cells).__name__}, not one value for "
            "each row; repeat it, or reduce it separately"
        )
    if torch and isinstance(cells, torch.Tensor):
        dtype = str(cells.dtype).removeprefix("torch.")
        return RankColumn("pt", dtype, [_native.cast(name, cells, "np")])
    if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(cells):
        raise ValueError(
            f"step {step}, column {name!r}: has masked values, which an array can't hold; give "
            "them a value with filled(), or pass tolist()"
        )
    array = np.asarray(cells).copy()
    if array.dtype.kind in "OSUT":
        return RankColumn("list", "", [snapshot(array.tolist())])
    return RankColumn("np", array.dtype.name, [array])


def _exchange(
    part: dict[str, RankColumn] | str, cause: Exception | None
) -> list[tuple[str, dict[str, RankColumn]]]:
    parts: list[Any] = [part]
    if distributed := distributed_if_initialized():
        # Pickled here, so that an unpicklable object raises on every rank.
        try:
            payload = pickle.dumps(part)
        except Exception as error:
            payload = pickle.dumps(f"an output can't be sent to the other ranks: {error!r}")
        parts = [None] * distributed.get_world_size()
        distributed.all_gather_object(parts, payload)
        parts = [pickle.loads(payload) for payload in parts]
    for rank, found in enumerate(parts):
        if isinstance(found, str):
            raise ValueError(f"rank {rank}, {found}") from cause
    return [(f"rank {rank}", columns) for rank, columns in enumerate(parts) if columns]


def _merge(parts: list[tuple[str, dict[str, RankColumn]]]) -> dict[str, RankColumn]:
    """Chains the steps of parts that agree on their columns. Each part comes with its name."""
    if not parts:
        return {}
    first, model = parts[0]
    for source, columns in parts:
        if columns.keys() != model.keys():
            raise ValueError(f"{source} has the columns {list(columns)}, but {first} {list(model)}")
        for name, column in columns.items():
            if column.describe() != model[name].describe():
                raise ValueError(
                    f"{source}, column {name!r}: {column.describe()}, "
                    f"but {first} has {model[name].describe()}"
                )
    return {
        name: column._replace(steps=[step for _, part in parts for step in part[name].steps])
        for name, column in model.items()
    }


def _join(name: str, column: RankColumn, pad_values: PadValues) -> Column:
    if column.container == "list":
        return [cell for step in column.steps for cell in step]
    shapes = {step.shape[1:] for step in column.steps}
    if len(shapes) == 1:
        return np.concatenate(column.steps)
    usual = IGNORE if are_labels(name) and column.steps[0].dtype.kind in "iu" else 0
    if (pad := pad_values.get(name, _USUAL_PADS.get(name, usual))) is None:
        raise RowError("its widths differ, and pad_values says never to pad it", None, name)
    # `pad` picks a dtype that holds both the values and the pad value.
    dtype = _native.pad([np.zeros(1, column.steps[0].dtype)], pad, False, 1, None).dtype
    rows = sum(map(len, column.steps))
    padded = np.full((rows, *map(max, zip(*shapes, strict=True))), pad, dtype)
    start = 0
    for step in column.steps:
        padded[(slice(start, start + len(step)), *map(slice, step.shape[1:]))] = step
        start += len(step)
    return padded


def _order(by: str, whole: Columns) -> Array:
    if by not in whole:
        raise ValueError(f"by={by!r} names no column; the outputs have {list(whole)}")
    # A list is kept as objects. NumPy could round two large integers to the same float, or turn 1
    # and "1" into the same string.
    keys = np.asarray(whole[by], object if isinstance(whole[by], list) else None)
    if keys.size != len(keys):
        raise RowError(f"sorting needs one value for each row, not {keys.shape[1:]}", None, by)
    keys = keys.reshape(-1)
    if (keys != keys).any():
        raise RowError("NaN identifies no row; sort by a column of integers", None, by)
    try:
        return np.unique(keys, return_index=True)[1]
    except TypeError as error:
        raise RowError(f"its values can't be sorted ({error})", None, by) from error


def _as_tensor(array: Array, dtype: str) -> Column:
    tensor = frameworks.wrapper("pt")(array)
    # The types that NumPy lacks travelled as float32.
    is_exotic = dtype.startswith(("bfloat", "float8"))
    return tensor.to(getattr(sys.modules["torch"], dtype)) if is_exotic else tensor
