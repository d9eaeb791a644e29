"""Builds features once, however many processes ask for them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fastcollate.base.errors import warn
from fastcollate.data.caching.keys import name_of

_building: ContextVar[tuple[Path, ...]] = ContextVar("building", default=())


def cached(directory: str | os.PathLike[str], build: Callable[[], Any], key: object) -> Any:
    """The memory-mapped result of `build()`, which runs only if `key` has none in `directory`.

    One process builds while the others wait. A file that is cut short or damaged is built again.
    It needs pyarrow and filelock.

    Args:
        directory: Where the files are kept. It is created if need be.
        build: Returns rows, feature objects, a dict of columns, an Arrow table or a
            `datasets.Dataset`.
        key: All that the result depends on: tokenizers and plain values, in lists and dicts.

    Returns:
        A dataset for a dataset, a table for a table, and otherwise a sequence of dict rows whose
        fields are also attributes.

    Raises:
        RowError: A field can't be stored.
        ValueError: A part of `key` has a type whose content can't be hashed.

    Example:
        >>> import tempfile
        >>> texts = ["a row", "another row"]
        >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        ...     rows = cached(directory, lambda: tokenizer(texts), key=[tokenizer, texts])
        ...     len(rows), rows[1]["input_ids"]
        (2, [101, 2178, 5216, 102])
    """
    try:
        from filelock import FileLock

        from fastcollate.data.caching import cache_format, results
    except ModuleNotFoundError as error:
        if error.name not in ("filelock", "pyarrow"):
            raise
        raise ImportError(
            "cached needs two packages: run `pip install pyarrow filelock`"
        ) from error
    if not callable(build):
        raise ValueError(f"build is a {type(build).__name__}; pass a function that returns it")

    path = Path(directory).expanduser().resolve() / f"{name_of(key)}.arrow"
    # Without the lock first, so that readers don't queue and the directory may be read-only.
    if cache_format.is_whole(path):
        return results.load(path)
    # An older file, which has no `exact_key` in its header, was named with each enum replaced by
    # its value. If the file of that name has `exact_key`, it belongs to a different key.
    former = path.with_stem(name_of(key, enums_by_value=True))
    if cache_format.is_whole(former) and "exact_key" not in cache_format.read(former)[0]:
        return results.load(former)
    if path in _building.get():
        raise ValueError("build() calls cached() with its own key; give the inner call another")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not cache_format.is_whole(path):
            if path.exists():
                warn(f"{path} is damaged, and is built again")
            token = _building.set((*_building.get(), path))
            try:
                results.store(path, build())
            finally:
                _building.reset(token)
    return results.load(path)
