"""Reads and sets the `__module__` of our classes and functions, which pickles record."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")


def is_ours(kind: object) -> bool:
    """Whether a class or function is fastcollate's, and not a user's subclass or wrapper."""
    return str(getattr(kind, "__module__", "")).partition(".")[0] == "fastcollate"


def pickled_from_package(kind: type[T]) -> type[T]:
    """Makes a class pickle as `fastcollate.<name>`. List the class in `pickling` too.

    This is for classes whose objects users get back from us, but never import.
    """
    kind.__module__ = "fastcollate"
    return kind
