"""Makes pickles name public modules only, so that the internal ones can move."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from importlib import import_module
from types import FunctionType
from typing import Any

# Where each class with `@pickled_from_package` is defined. Stored pickles rely on these names.
_RETURNED = {
    "data.caching.cached_rows": ("CachedRow", "CachedRows"),
    "data.packing.iterable_dataset": ("WindowPacker",),
    "inspection.costs": ("Cost",),
    "inspection.description": ("Description",),
    "inspection.marked_line": ("Mark", "Span"),
    "inspection.view": ("BatchView", "Passage"),
    "model.compaction.compact_report": ("CompactReport",),
    "trainer.profiling.profile_report": ("MethodProfile", "Profile"),
}


def find_returned_class(name: str) -> Any:
    """The package's `__getattr__`. Some of these classes need pyarrow, so they load on demand."""
    for module, names in _RETURNED.items():
        if name in names:
            return getattr(import_module(f"fastcollate.{module}"), name)
    raise AttributeError(f"module 'fastcollate' has no attribute {name!r}")


def publish(module: str, names: Iterable[str]) -> None:
    """Makes `module` the `__module__` of the internal classes and functions that it exports."""
    for name in names:
        value = getattr(sys.modules[module], name)
        if not isinstance(value, type | FunctionType) or value.__module__.count(".") < 2:
            continue
        if isinstance(value, type):
            # `typing.get_type_hints` would look the annotations' names up in the new module.
            value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        value.__module__ = module
