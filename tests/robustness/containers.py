"""Puts plain numbers and lists into any of the containers that rows come in."""

import array
from collections import OrderedDict, UserDict, UserList, deque
from types import MappingProxyType, SimpleNamespace

import numpy as np

_INTEGERS = {
    code: (np.iinfo(code).min, np.iinfo(code).max)
    for code in ("i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
}


class Index:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


class ArrayLike:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class Integer(int):
    pass


class Items(list):
    pass


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if type(value) is list else [value]


def dtype_for(choices, value):
    """One that holds every number exactly, if there is one. Floats must fit float16."""
    numbers = leaves(value)
    if any(type(number) is float for number in numbers):
        return choices.pick("f8", "f4", "f2")
    low, high = min(numbers, default=0), max(numbers, default=0)
    codes = [code for code, (least, most) in _INTEGERS.items() if least <= low and high <= most]
    return choices.pick(*codes) if codes else None


def laid_out(choices, values):
    """An equal array, with any strides, alignment and byte order."""
    match choices.up_to(7):
        case 1:
            return np.repeat(values, 2, axis=-1)[..., ::2]
        case 2:
            return values[::-1].copy()[::-1]
        case 3:
            return values.astype(values.dtype.newbyteorder())
        case 4:
            return np.frombuffer(b"x" + values.tobytes(), values.dtype, offset=1).reshape(
                values.shape
            )
        case 5:
            return np.asfortranarray(values)
        case 6 if values.size and (values == values.flat[0]).all():
            return np.broadcast_to(values.flat[0], values.shape)
    return values


def _number(choices, value):
    kind = choices.up_to(7)
    if kind in (1, 2) and (dtype := dtype_for(choices, value)):
        return np.array(value, dtype)[()] if kind == 1 else np.array(value, dtype)
    if kind in (3, 4) and type(value) is int:
        return Index(value) if kind == 3 else Integer(value)
    return value


def dress(choices, value):
    """The same numbers, in the same nesting."""
    if type(value) is not list:
        return _number(choices, value)
    kind, is_flat = choices.up_to(9), bool(value) and all(type(item) is int for item in value)
    if kind in (1, 2, 3, 4) and (dtype := dtype_for(choices, value)):
        values = np.array(value, dtype)
        if kind == 3 and is_flat:
            return array.array(values.dtype.char, value)
        return ArrayLike(values) if kind == 4 else laid_out(choices, values)
    if kind == 5 and is_flat and value == list(run := range(value[0], value[0] + len(value))):
        return run
    items = list(value)
    for _ in range(choices.pick(0, 0, 1, 4) if items else 0):
        at = choices.up_to(len(items) - 1)
        items[at] = dress(choices, value[at])
    if kind == 6:
        return np.fromiter(items, object, len(items))
    return choices.pick(list, list, list, tuple, deque, UserList, Items)(items)


def _as_array(choices, cell):
    return np.array(cell, dtype_for(choices, cell)) if type(cell) is list else cell


def dress_batch(choices, rows):
    # Batches of only lists, or only arrays, have paths of their own.
    style = choices.pick(dress, dress, _as_array, lambda _, cell: cell)
    rows = [{name: style(choices, cell) for name, cell in row.items()} for row in rows]
    if choices.one_in(4):
        rows[1:] = [dict(reversed(row.items())) for row in rows[1:]]
    if choices.one_in(6):
        return {name: [row[name] for row in rows] for name in rows[0]}
    forms = (dict, dict, OrderedDict, UserDict, MappingProxyType, lambda r: SimpleNamespace(**r))
    return choices.pick(list, list, tuple, iter)([choices.pick(*forms)(row) for row in rows])
