"""The module that our classes and functions say they are from, which pickles record."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")


def is_ours(kind: object) -> bool:
    """Whether a class or function is fastcollate's, and not a user's subclass or wrapper."""
    return str(getattr(kind, "__module__", "")).partition(".")[0] == "fastcollate"


def pickled_from_package(kind: type[T]) -> type[T]:
    """For a class whose objects users hold without importing it. List it in `pickling` too."""
    kind.__module__ = "fastcollate"
    return kind
