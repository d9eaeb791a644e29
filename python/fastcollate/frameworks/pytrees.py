"""Registers `Batch` as a container. To torch, JAX and Keras an unknown dict subclass is a leaf."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

from fastcollate.base.protocols import Column
from fastcollate.frameworks.batch import Batch


def _flatten(batch: Batch) -> tuple[list[Column], tuple[str, ...]]:
    """The columns and their names, sorted by name.

    JAX and Keras sort a dict in the same way, so that the order of keys causes no new trace.
    """
    names = tuple(sorted(batch))
    return [batch[name] for name in names], names


def _rebuild(names: Iterable[str], columns: Iterable[Column]) -> Batch:
    return Batch(zip(names, columns, strict=True))


def _torch() -> None:
    import torch
    from torch.utils import _pytree

    _pytree.register_pytree_node(
        Batch,
        lambda batch: (list(batch.values()), list(batch)),
        lambda columns, names: _rebuild(names, columns),
        serialized_type_name="fastcollate.Batch",
        flatten_with_keys_fn=lambda batch: (
            [(_pytree.MappingKey(name), column) for name, column in batch.items()],
            list(batch),
        ),
    )
    # Files saved by older releases name the module that defined `Batch` in that release.
    modules = ("fastcollate", "fastcollate.batch", "fastcollate.frameworks.batch")
    torch.serialization.add_safe_globals([(Batch, f"{module}.Batch") for module in modules])


def _jax() -> None:
    from jax import tree_util

    def with_keys(batch: Batch) -> tuple[list[Column], tuple[str, ...]]:
        _, names = _flatten(batch)
        return [(tree_util.DictKey(name), batch[name]) for name in names], names

    tree_util.register_pytree_with_keys(Batch, with_keys, _rebuild, _flatten)


def _keras() -> None:
    if optree := sys.modules.get("optree"):
        optree.register_pytree_node(
            Batch, lambda batch: (*_flatten(batch), sorted(batch)), _rebuild, namespace="keras"
        )


_pending: dict[str, Callable[[], None]] = {"torch": _torch, "jax": _jax, "keras": _keras}


def register() -> None:
    """Registers once with each framework that is imported, and imports none."""
    for module in list(_pending):
        # Of two threads, only one gets the function.
        if sys.modules.get(module) and (register_with := _pending.pop(module, None)):
            register_with()


# Runs at import, since `torch.load` accepts only allow-listed classes and may precede any
# collation.
register()
