"""Arrow arrays back to the Python values that `encoding` made them of."""

from __future__ import annotations

from itertools import pairwise

import pyarrow as pa

from fastcollate.base.protocols import Array, Cell
from fastcollate.data.caching.encoding import Form


def is_native(form: Form) -> bool:
    """Whether a collator can read values of this form straight from Arrow, without `decode`."""
    return bool(form == "plain" or (form[0] in ("list", "tuple") and is_native(form[1])))


def decode(array: pa.Array, form: Form) -> list[Cell]:
    if form == "plain":
        plain: list[Cell] = array.to_pylist()
        return plain
    values: list[Cell]
    if form == "array":
        items, shapes = array.field("values"), array.field("shape").to_pylist()
        flat = items.flatten().to_numpy(zero_copy_only=False, writable=True)
        parts = zip(_cut(flat, items), shapes, strict=True)
        values = [part.reshape(shape or -1) for part, shape in parts]
    elif form[0] == "record":
        fields = [decode(array.field(name), inner) for name, inner in form[1].items()]
        values = [dict(zip(form[1], cells, strict=True)) for cells in zip(*fields, strict=True)]
    elif form[0] == "dict":
        pairs = array.flatten()
        keys, items = decode(pairs.field("key"), form[1]), decode(pairs.field("value"), form[2])
        values = list(map(dict, _cut(list(zip(keys, items, strict=True)), array)))
    else:
        values = _cut(decode(array.flatten(), form[1]), array)
        if form[0] == "tuple":
            values = list(map(tuple, values))
    if array.null_count:
        is_valid = array.is_valid().to_pylist()
        values = [value if valid else None for value, valid in zip(values, is_valid, strict=True)]
    return values


def _cut(flat: list[Cell] | Array, lists: pa.Array) -> list[Cell]:
    if len(lists) == 0:
        return []
    offsets = lists.offsets.to_numpy()
    return [flat[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
