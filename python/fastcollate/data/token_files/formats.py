"""Opens token files of any known format, and joins them into one run of tokens."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastcollate.base.errors import warn
from fastcollate.base.protocols import Array
from fastcollate.data.sources.source import Numbers
from fastcollate.data.token_files import datatrove, headers, megatron
from fastcollate.data.token_files.mapped import map_file
from fastcollate.data.token_files.shards import Tokens, concatenate

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# The endings of files that describe tokens, and of the files that hold those tokens.
_COMPANIONS = {".idx": ".bin", ".ds.index": ".ds", ".ds.loss": ".ds", ".ds.metadata": ".ds"}


class _File(NamedTuple):
    path: str
    tokens: Array
    # `None` if the file does not say where its rows are.
    offsets: Numbers | None


def read_megatron(prefixes: Paths, by_document: bool) -> tuple[Tokens, Numbers]:
    names = _listed(prefixes)
    return _joined([_File(f"{name}.bin", *megatron.read(name, by_document)) for name in names])


def read(paths: Paths, dtype: DTypeLike | None, by_document: bool) -> tuple[Tokens, Numbers]:
    """The tokens of all the files, and the offsets of their rows."""
    wanted = None if dtype is None else _integer_dtype(dtype)
    names = [name for pattern in _listed(paths) for name in _matches(pattern)]
    files = [_open(name, wanted, by_document) for name in names]
    for path, tokens, offsets in files:
        if wanted is not None and len(tokens) and tokens.dtype != wanted:
            raise ValueError(f"dtype is {wanted}, but {path} holds {tokens.dtype}; leave dtype out")
        if by_document and offsets is None:
            raise ValueError(
                f"{path} has no index of its documents; leave out documents=True, and pass the "
                "result's .values to TokenRows.split"
            )
    joined = _joined(files)
    if masks := [f"{name}.loss" for name in names if os.path.isfile(f"{name}.loss")]:
        warn(
            f"{masks[0]} says which tokens to train on, but loss masks are not supported, so the "
            "loss will cover every token. If that is what you want, move the .loss files elsewhere"
        )
    return joined


def _integer_dtype(given: DTypeLike) -> np.dtype[Any]:
    try:
        if (dtype := np.dtype(given)).kind in "iu":
            return dtype
    except TypeError:
        pass
    raise ValueError(f"dtype must be one of NumPy's integers, such as np.uint16, not {given!r}")


def _listed(paths: Paths) -> list[str]:
    if isinstance(paths, Set):
        raise ValueError("the order of a set differs between processes; pass sorted(paths)")
    has_several_paths = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    names = []
    for path in paths if has_several_paths else [paths]:  # type: ignore[union-attr]
        if not isinstance(path, str | bytes | os.PathLike):
            raise ValueError(f"expected a path or a list of paths, found {type(path).__name__}")
        names.append(os.fsdecode(path))
    if not names:
        raise ValueError("the list of paths is empty")
    return names


def _matches(pattern: str) -> list[str]:
    """The files that a path or a glob pattern names, or the `.bin` file of a Megatron prefix."""
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isfile(f"{pattern}.idx"):
        return [f"{pattern}.bin"]
    names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not names:
        raise FileNotFoundError(f"no file has the name, or matches the pattern, {pattern}")
    for name in names:
        if not os.path.isfile(name):
            raise ValueError(
                f"{name} is not a file; for the shards in a folder, pass a pattern such as "
                f"{os.path.join(name, '*.bin')!r}"
            )
    return names


def _open(path: str, dtype: np.dtype[np.integer] | None, by_document: bool) -> _File:
    for ending, tokens_ending in _COMPANIONS.items():
        if path.endswith(ending):
            raise ValueError(f"{path} holds no tokens; name only the {tokens_ending} files")
    prefix, suffix = os.path.splitext(path)
    if suffix == ".bin" and os.path.isfile(f"{prefix}.idx"):
        return _File(path, *megatron.read(prefix, by_document))
    if suffix == ".ds" and os.path.isfile(f"{path}.index"):
        return _File(path, *datatrove.read(path))
    data = map_file(path)
    tokens = headers.read(path, data)
    if tokens is None:
        return _File(path, _flat_tokens(path, data, dtype), None)
    if tokens.ndim == 1:
        return _File(path, tokens, None)
    rows, length = tokens.shape
    return _File(path, tokens.reshape(-1), np.arange(rows + 1, dtype=np.int64) * length)


def _flat_tokens(path: str, data: Array, dtype: np.dtype[np.integer] | None) -> Array:
    if dtype is None:
        raise ValueError(
            f"{path} has no header and no index beside it, so its dtype is unknown; if it holds "
            "only tokens, pass their dtype, such as dtype=np.uint16"
        )
    if len(data) % dtype.itemsize:
        raise ValueError(f"{path} is cut short or is not {dtype}: it has {len(data)} bytes")
    return data.view(dtype)


def _joined(files: Sequence[_File]) -> tuple[Tokens, Numbers]:
    with_rows = [file.path for file in files if file.offsets is not None]
    without = [file.path for file in files if file.offsets is None]
    if with_rows and without:
        raise ValueError(
            f"{with_rows[0]} is divided into rows, but {without[0]} is not; restore its index, or "
            "open it by itself"
        )
    tokens = concatenate([file.tokens for file in files], [file.path for file in files])
    ends = [
        np.array([len(file.tokens)]) if file.offsets is None else file.offsets[1:] for file in files
    ]
    offsets, row = np.zeros(1 + sum(map(len, ends)), np.int64), 0
    for own in ends:
        # The last row of a file ends with its last token.
        np.add(own, offsets[row], out=offsets[row + 1 : row + 1 + len(own)])
        row += len(own)
    return tokens, offsets
