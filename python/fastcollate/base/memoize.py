"""Caches the options that collators build for each batch, since they rarely change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from fastcollate import _native

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """Caches the results of a pure function that is called with positional arguments only.

    A result is reused only if all arguments are numbers, strings, `None` or tuples of
    those. So a list or a tensor that the user changes in place is read again on every call.
    """
    return cast(F, _native.Memoized(function))
