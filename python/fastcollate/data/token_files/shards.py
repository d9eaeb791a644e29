"""Several arrays of tokens as one, without copying them."""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import accumulate, chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastcollate.base.protocols import Array
from fastcollate.collators.inputs.arrow_rows import row_numbers


class Shards(np.lib.mixins.NDArrayOperatorsMixin):
    """A read-only stand-in for the concatenation of some arrays. `concatenate` makes one.

    A slice copies nothing. `np.asarray`, and so any NumPy function or operator, copies all of it.
    """

    ndim = 1

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = [_read_only(array) for array in arrays]
        # The position of each array's first token, and then the number of all tokens.
        self._starts = [0, *accumulate(map(len, arrays))]
        self.dtype, self.size = arrays[0].dtype, self._starts[-1]
        self.shape = (self.size,)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the `values` of a `TokenRows`, which is a public name."""
        rows = import_module("fastcollate").TokenRows(self, [len(self)])
        return getattr, (rows, "values")

    def __repr__(self) -> str:
        return f"<{self.size:,} tokens of {self.dtype} in {len(self.arrays):,} shards>"

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[np.integer]:
        return chain.from_iterable(self.arrays)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            span = range(self.size)[index]
            if span.step == 1:
                return self._between(span.start, span.stop)
            return self._take(np.arange(span.start, span.stop, span.step))
        if np.ndim(index) == 0:
            return self._take(np.array([operator.index(index)]))[0]
        index = np.asarray(index)
        if index.dtype == bool and index.shape == self.shape:
            index = np.flatnonzero(index)
        return self._take(index.reshape(-1)).reshape(index.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("the tokens are in several shards, so one array of them is a copy")
        return np.concatenate(self.arrays, dtype=dtype or self.dtype, casting="unsafe")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(one, Shards) for one in options.get("out", ())):
            raise ValueError("the tokens are read-only")
        arrays = (np.asarray(one) if isinstance(one, Shards) else one for one in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def astype(self, dtype: DTypeLike) -> Array:
        return np.asarray(self, dtype)

    def tolist(self) -> list[int]:
        return [token for array in self.arrays for token in array.tolist()]

    def _between(self, start: int, stop: int) -> Tokens:
        if start >= stop:
            return self.arrays[0][:0]
        starts = self._starts
        shards = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        parts = [self.arrays[at][max(start - starts[at], 0) : stop - starts[at]] for at in shards]
        return parts[0] if len(parts) == 1 else Shards(parts)

    def _take(self, positions: Array) -> Array:
        positions = row_numbers(positions, self.size)
        order = positions.argsort()
        groups = np.split(order, positions[order].searchsorted(self._starts[1:-1]))
        taken = np.empty(len(positions), self.dtype)
        for array, start, group in zip(self.arrays, self._starts, groups, strict=False):
            taken[group] = array[positions[group] - start]
        return taken


Tokens: TypeAlias = Array | Shards


def concatenate(arrays: Sequence[Array], names: Sequence[str]) -> Tokens:
    """One or more flat arrays as one. An error calls each array by its entry in `names`."""
    filled = [(array, name) for array, name in zip(arrays, names, strict=True) if len(array)]
    first, first_name = filled[0] if filled else (arrays[0], names[0])
    for array, name in filled:
        if array.dtype != first.dtype:
            raise ValueError(
                f"{name} has the dtype {array.dtype}, but {first_name} has {first.dtype}. They may "
                "come from different tokenizers; if not, make a TokenRows for each dtype, and join "
                "those with mix"
            )
    return Shards([array for array, _ in filled]) if len(filled) > 1 else first


def arrays_of(tokens: Tokens) -> list[Array]:
    return tokens.arrays if isinstance(tokens, Shards) else [tokens]


def read_only(tokens: Tokens) -> Tokens:
    return tokens if isinstance(tokens, Shards) else _read_only(tokens)


def _read_only(array: Array) -> Array:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
