"""Python values to Arrow arrays, such that `decoding` gives them back unchanged.

pyarrow's own inference fills in a dict's missing keys, turns text into bytes, and has no place for
integer keys or an array's shape. So the containers are taken apart here, a level at a time, and a
*form* records what they were:

    "plain"                                 None, numbers, text or bytes
    ["list", form], ["tuple", form]
    ["record", {name: form}]                dicts with the same string keys
    ["dict", form of keys, form of values]  any other dicts
    "array"                                 NumPy arrays, stored as shape and values
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Cell
from fastcollate.collators.inputs.row_fields import DEEPEST, is_series

Form = Any
# Maps an index into the values being encoded to its row and field, for error messages.
Locate = Callable[[int], tuple[int, str]]

_NUMBERS = (int, float, np.integer, np.float16, np.float32, np.bool_)
_KINDS: dict[str, Any] = {
    "a number": _NUMBERS,
    "text": str,
    "bytes": bytes,
    "a dict": Mapping,
    "a list": (list, tuple, np.ndarray),
}
_SCALAR_EXAMPLES = {
    pa.null(): None,
    pa.bool_(): False,
    pa.int8(): 0,
    pa.int32(): 2**7,
    pa.int64(): 2**31,
    pa.float64(): 0.5,
    pa.large_string(): "",
    pa.large_binary(): b"",
}


def encode(values: list[Cell], locate: Locate, depth: int = 0) -> tuple[pa.Array, Form]:
    types = set(map(type, values)) - {type(None)}
    if not types:
        return pa.nulls(len(values)), "plain"
    if any(map(_is_array_like, types)):
        values = [_as_numpy(value, at, locate) for at, value in enumerate(values)]
        types = set(map(type, values)) - {type(None)}
    kind = _one_kind(values, types, locate)
    if kind not in ("a dict", "a list"):
        return _scalars(values, types, kind, locate), "plain"
    if depth > DEEPEST:
        raise _refusal(locate, 0, f"it nests more than {DEEPEST} deep")
    if kind == "a dict":
        return _dicts(values, locate, depth)
    if types == {np.ndarray}:
        dtypes = {value.dtype.newbyteorder("=") for value in values if value is not None}
        if len(dtypes) == 1 and (dtype := dtypes.pop()).kind in "biuf" and dtype.itemsize <= 8:
            return _arrays(values, dtype), "array"
    offsets = _offsets(values)
    items = list(chain.from_iterable(value for value in values if value is not None))
    child, form = encode(items, _within(offsets, locate), depth + 1)
    is_tuple = all(issubclass(one, tuple) for one in types)
    lists = pa.LargeListArray.from_arrays(offsets, child, mask=_missing(values))
    return lists, ["tuple" if is_tuple else "list", form]


def examples(form: Form, kind: pa.DataType) -> list[Cell]:
    """A few small values that `encode` gives this form and this Arrow type."""
    if form == "plain":
        return [_SCALAR_EXAMPLES[kind]]
    if form == "array":
        return [np.empty(0, kind["values"].type.value_type.to_pandas_dtype())]
    if form[0] == "record":
        fields = {name: examples(inner, kind[name].type) for name, inner in form[1].items()}
        return [
            {name: cells[at % len(cells)] for name, cells in fields.items()}
            for at in range(max(map(len, fields.values())))
        ]
    if form[0] == "dict":
        key = examples(form[1], kind.value_type["key"].type)[0]
        # The empty dict keeps these from being encoded as records.
        return [{}, *({key: item} for item in examples(form[2], kind.value_type["value"].type))]
    items = examples(form[1], kind.value_type)
    return [tuple(items) if form[0] == "tuple" else items]


def _refusal(locate: Locate, at: int, problem: str) -> RowError:
    row, field = locate(at)
    return RowError(f"can't be stored: {problem}; convert it, or leave it out", row, field or None)


def _is_array_like(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, np.generic)


def _as_numpy(value: Cell, at: int, locate: Locate) -> Cell:
    """A tensor as an array, and an array of no dimensions as its one value."""
    if not _is_array_like(type(value)):
        return value
    if is_series(value):
        return dict(value.items())
    torch, masked = sys.modules.get("torch"), sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        return value.tolist()
    try:
        is_torch = torch and isinstance(value, torch.Tensor)
        array = value.numpy(force=True) if is_torch else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise _refusal(locate, at, f"NumPy can't hold it ({error})") from error
    return array if array.ndim else array[()]


def _kind_of(kind: type) -> str | None:
    if issubclass(kind, np.timedelta64):  # An integer, to NumPy.
        return None
    return next((name for name, base in _KINDS.items() if issubclass(kind, base)), None)


def _one_kind(values: list[Cell], types: set[type], locate: Locate) -> str:
    kinds = {one: _kind_of(one) for one in types}
    first = kinds[type(next(value for value in values if value is not None))]
    if first is not None and len(set(kinds.values())) == 1:
        return first
    at = next(
        at
        for at, value in enumerate(values)
        if value is not None and (first is None or kinds[type(value)] != first)
    )
    found = kinds[type(values[at])]
    if found is None:
        raise _refusal(locate, at, f"it holds a {type(values[at]).__name__}")
    raise _refusal(locate, at, f"it holds {found} where earlier values are {first}")


def _scalars(values: list[Cell], types: set[type], kind: str, locate: Locate) -> pa.Array:
    if kind != "a number":
        arrow_type = pa.large_string() if kind == "text" else pa.large_binary()
    elif types <= {bool, np.bool_}:
        arrow_type = pa.bool_()
    else:
        is_float = any(issubclass(one, float | np.floating) for one in types)
        arrow_type = pa.float64() if is_float else pa.int64()
        if not types <= {int, float}:
            values = [_as_number(value) for value in values]
    try:
        array = pa.array(values, arrow_type)
    except (ValueError, OverflowError):
        for at, value in enumerate(values):
            try:
                pa.scalar(value, arrow_type)
            except (ValueError, OverflowError) as error:
                problem = f"Arrow's {arrow_type} can't hold one of its values ({error})"
                raise _refusal(locate, at, problem) from error
        raise
    return _narrowest(array) if arrow_type == pa.int64() else array


def _as_number(value: Cell) -> int | float | None:
    if value is None:
        return None
    return float(value) if isinstance(value, float | np.floating) else int(value)


def _narrowest(integers: pa.Array) -> pa.Array:
    for narrow in (pa.int8(), pa.int32()):
        try:
            return integers.cast(narrow)
        except pa.ArrowInvalid:
            continue
    return integers


def _missing(values: list[Cell]) -> pa.Array:
    flags = [value is None for value in values]
    return pa.array(flags) if any(flags) else None


def _offsets(values: list[Cell]) -> NDArray[np.int64]:
    return np.cumsum([0, *(0 if value is None else len(value) for value in values)], dtype=np.int64)


def _within(offsets: NDArray[np.int64], locate: Locate) -> Locate:
    return lambda at: locate(int(np.searchsorted(offsets, at, "right")) - 1)


def _arrays(values: list[Cell], dtype: np.dtype[Any]) -> pa.Array:
    flat = [np.empty(0, dtype) if value is None else value.ravel() for value in values]
    items = pa.LargeListArray.from_arrays(_offsets(flat), np.concatenate(flat, dtype=dtype))
    shapes = [() if value is None else value.shape for value in values]
    fields = [pa.array(shapes, pa.large_list(pa.int64())), items]
    return pa.StructArray.from_arrays(fields, ["shape", "values"], mask=_missing(values))


def _dicts(values: list[Cell], locate: Locate, depth: int) -> tuple[pa.Array, Form]:
    present = [value for value in values if value is not None]
    names = list(present[0])
    is_record = names and all(isinstance(name, str) for name in names)
    if is_record and all(value.keys() == present[0].keys() for value in present):
        fields, forms = [], {}
        for name in names:
            cells = [None if value is None else value[name] for value in values]
            field, forms[name] = encode(cells, _inside(name, locate), depth + 1)
            fields.append(field)
        return pa.StructArray.from_arrays(fields, names, mask=_missing(values)), ["record", forms]
    offsets = _offsets(values)
    inner = _within(offsets, locate)
    keys, key_form = encode(list(chain.from_iterable(present)), inner, depth + 1)
    items, form = encode([value[key] for value in present for key in value], inner, depth + 1)
    pairs = pa.StructArray.from_arrays([keys, items], ["key", "value"])
    lists = pa.LargeListArray.from_arrays(offsets, pairs, mask=_missing(values))
    return lists, ["dict", key_form, form]


def _inside(name: str, locate: Locate) -> Locate:
    def located(at: int) -> tuple[int, str]:
        row, field = locate(at)
        return row, f"{field}.{name}" if field else name

    return located
