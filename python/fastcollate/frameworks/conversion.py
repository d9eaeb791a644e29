"""Makes tensors of a finished batch's columns, in the dtypes that the framework itself chooses."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module

import numpy as np

from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Column, Columns

_CONSTRUCTORS = {
    "pt": ("torch", "as_tensor"),
    "np": ("numpy", "asarray"),
    "tf": ("tensorflow", "convert_to_tensor"),
    "jax": ("jax.numpy", "asarray"),
}


def converted(columns: Mapping[str, Column], tensor_type: str, adds_axis: bool) -> Columns:
    framework = getattr(tensor_type, "value", tensor_type)
    if framework not in _CONSTRUCTORS:
        raise ValueError(f"tensor_type must be 'pt', 'np', 'tf' or 'jax', not {tensor_type!r}")
    return {name: _tensor(name, column, framework, adds_axis) for name, column in columns.items()}


def _tensor(name: str, column: Column, framework: str, adds_axis: bool) -> Column:
    if isinstance(column, Mapping):
        nested: Column = type(column)
        return nested(converted(column, framework, adds_axis))
    if column is None or (framework in ("pt", "jax") and _is_text(column)):
        return column
    if adds_axis and framework == "tf":  # TensorFlow's dtype changes if an array is in a list.
        column, adds_axis = [_prepared(column, framework)], False
    module, function = _CONSTRUCTORS[framework]
    construct = getattr(import_module(module), function)
    try:
        tensor = construct(_prepared(column, framework))
    except (TypeError, ValueError, RuntimeError) as error:
        problem = f"can't be made a tensor ({error}); pad its rows with fastcollate.pad"
        raise RowError(problem, column=name) from error
    return tensor[None] if adds_axis else tensor


def _is_text(column: Column) -> bool:
    return _is_text(column[0]) if isinstance(column, list) and column else isinstance(column, str)


def _prepared(column: Column, framework: str) -> Column:
    """Treats empty lists, lists of arrays and ragged lists as transformers does."""
    if not isinstance(column, list | tuple):
        return column
    if not all(isinstance(row, list | tuple) or np.ndim(row) for row in column):
        return column
    if not any(map(len, column)):
        return np.array(column, np.int64)
    if framework == "np" and len(set(map(len, column))) > 1:
        return np.fromiter(map(np.asarray, column), object)
    return np.array(column) if framework != "tf" and hasattr(column[0], "shape") else column
