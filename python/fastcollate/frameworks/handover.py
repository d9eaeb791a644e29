"""The last step of every collator: handing NumPy arrays to a framework, without a copy."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import cast

import numpy as np

from fastcollate import _native
from fastcollate.base.protocols import Array, Column, Columns, Framework
from fastcollate.frameworks import pytrees
from fastcollate.frameworks.batch import Batch

# For each value of `return_tensors`: the module that it needs, which is also the name to install.
_MODULES = {"pt": "torch", "np": "numpy", "tf": "tensorflow", "jax": "jax"}


def name_of(return_tensors: object) -> Framework:
    """`return_tensors` as a plain string. It may be a member of transformers' `TensorType`."""
    name = getattr(return_tensors, "value", return_tensors)
    if not isinstance(name, str) or name not in _MODULES:
        raise ValueError(
            f"return_tensors must be 'pt', 'np', 'tf' or 'jax', not {return_tensors!r}"
        )
    return cast(Framework, name)


@cache
def wrapper(framework: str) -> Callable[[Array], Column]:
    """The function that makes the framework's tensor from an array, on the same memory."""
    # Returns before any import, since a fork during an import leaves its lock held in the child.
    if framework == "np":
        return np.asarray
    module = _MODULES[framework]
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ImportError(
            f"return_tensors={framework!r} needs {module}: run `pip install {module}`, "
            "or pass return_tensors='np'"
        ) from error
    wrap: Callable[[Array], Column] = import_module(f"{__package__}.{module}").wrap
    return wrap


_modules_seen = 0


def register_pytrees() -> None:
    """Registers `Batch` as a pytree with the frameworks imported so far.

    A NumPy batch goes into `jax.jit` or Keras too, so this can't wait for `return_tensors`.
    """
    global _modules_seen
    pytrees.register()
    _modules_seen = len(sys.modules)


def deliver(columns: Columns, framework: str) -> Batch:
    """A batch with the arrays of `columns` as tensors, and all else as it is."""
    wrap = None if framework == "np" else wrapper(framework)
    if len(sys.modules) != _modules_seen:
        register_pytrees()
    return _native.make_batch(Batch, columns, wrap)
