"""The public `TokenRows`: a dataset over one flat array of tokens."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from fastcollate.errors import warn
from fastcollate.options import bounded, integer
from fastcollate.protocols import Array, Row
from fastcollate.sources import megatron
from fastcollate.sources.arrow_rows import ArrowRows, row_numbers
from fastcollate.sources.indexed import IndexedSource
from fastcollate.sources.slices import Slices, document_offsets
from fastcollate.sources.source import Numbers, Source


class TokenRows(Sequence[Row]):
    """A dataset whose row `i` is `{"input_ids": values[offsets[i]:offsets[i + 1]]}`.

    Collators read it in place, through a `Loader` or a `DataLoader`. A mapped file goes to worker
    processes by its name.

    Args:
        values: A 1-D array or `np.memmap` of any integer dtype.
        offsets: Where each row begins, and then where the last one ends.

    Raises:
        ValueError: The offsets are out of order or out of bounds.

    Example:
        >>> rows = TokenRows(np.array([7, 8, 9, 5, 6], np.uint16), [0, 3, 5])
        >>> collator = DataCollatorWithPadding(tokenizer, return_tensors="np")
        >>> next(iter(Loader(rows, collator, batch_size=2))).input_ids
        array([[7, 8, 9],
               [5, 6, 0]])
    """

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        tokens = _tokens(values)
        self._slices = Slices(tokens, _offsets(offsets, len(tokens)))

    @classmethod
    def split(cls, values: ArrayLike, eos_id: int) -> TokenRows:
        """A row for each document, with the `eos_id` that ends it. The last may lack one.

        >>> [row["input_ids"].tolist() for row in TokenRows.split([7, 8, 0, 9, 0, 5], eos_id=0)]
        [[7, 8, 0], [9, 0], [5]]
        """
        tokens = _tokens(values)
        offsets = document_offsets(tokens, _eos(eos_id, tokens))
        if len(offsets) == 2 and tokens[-1] != eos_id:
            warn(
                f"none of the {len(tokens):,} tokens is eos_id={eos_id}, so all are one row; check "
                f"the id, and that the dtype is really {tokens.dtype}"
            )
        return cls._of(Slices(tokens, offsets))

    @classmethod
    def windows(cls, values: ArrayLike, length: int, *, eos_id: int | None = None) -> TokenRows:
        """Rows of `length` tokens each, across documents. A shorter rest at the end is left out.

        With `eos_id` each row is a pack: `seq_lengths` has the lengths of its documents, so that a
        collator with `layout=Packed()` keeps them apart.

        >>> rows = TokenRows.windows([7, 8, 0, 9, 9, 0, 5, 5, 5], 4, eos_id=0)
        >>> len(rows), rows[0]
        (2, {'input_ids': array([7, 8, 0, 9]), 'seq_lengths': [3, 1]})
        """
        tokens, length = _tokens(values), bounded("length", length, 1, bits=31)
        if length > len(tokens):
            raise ValueError(f"length is {length}, but there are only {len(tokens)} tokens")
        return cls._of(Slices(tokens, length, None if eos_id is None else _eos(eos_id, tokens)))

    @classmethod
    def from_megatron(cls, prefix: str | os.PathLike[str]) -> TokenRows:
        """The sequences in `prefix.bin` and `prefix.idx`, as Megatron and datatrove write them.

        Raises:
            ValueError: A file is cut short or damaged, or has an unknown version or dtype.
        """
        values, offsets = megatron.read(os.fsdecode(prefix))
        return cls._of(Slices(_tokens(values), offsets))

    def chunked(self, length: int) -> TokenRows:
        """The same tokens, with each row of more than `length` cut into several.

        >>> rows = TokenRows([7, 7, 7, 7, 7, 9], [0, 5, 6]).chunked(2)
        >>> [row["input_ids"].tolist() for row in rows]
        [[7, 7], [7, 7], [7], [9]]
        """
        return self._of(self._slices.chunked(bounded("length", length, 1, bits=31)))

    @property
    def values(self) -> Array:
        """The array that the rows are slices of, read-only."""
        return self._slices.values

    def __len__(self) -> int:
        return len(self._slices)

    def __getitem__(self, index: SupportsIndex | slice) -> Row:
        if isinstance(index, slice):
            numbers = range(len(self))[index]
            if numbers.step != 1:
                raise ValueError("a slice of TokenRows has neighbouring rows; leave the step out")
            return self._of(self._slices.between(numbers.start, numbers.start + len(numbers)))
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"row {number} of {len(self)}")
        return self._slices.view(number % len(self))

    def __getitems__(self, numbers: Iterable[int]) -> list[Row]:
        """Several rows at once. torch's DataLoader looks for this name."""
        if type(self).__getitem__ is not TokenRows.__getitem__:
            return [self[number] for number in numbers]
        return ArrowRows(self._slices, row_numbers(list(numbers), len(self)))

    def __repr__(self) -> str:
        return f"<TokenRows: {len(self):,} rows of {self.values.dtype}>"

    def _as_source(self, fields: Sequence[str] | None) -> Source:
        # A user's subclass may give other rows than the slices.
        is_own = type(self).__getitem__ is TokenRows.__getitem__
        return self._slices if is_own else IndexedSource(self, fields)

    @classmethod
    def _of(cls, slices: Slices) -> TokenRows:
        rows = object.__new__(cls)
        rows._slices = slices
        return rows


def _integers(name: str, given: ArrayLike) -> Array:
    if isinstance(given, str | os.PathLike):
        raise ValueError(
            f"{name} is a path; open it with np.memmap(path, dtype, 'r'), or a .npy file with "
            "np.load(path, mmap_mode='r')"
        )
    if np.ma.is_masked(given):
        raise ValueError(f"{name} has masked numbers; fill them in")
    array = np.asarray(given)
    if array.ndim != 1:
        raise ValueError(f"{name} has the shape {array.shape}; give one axis, as reshape(-1) does")
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"{name} has the dtype {array.dtype}; give integers")
    return array


def _tokens(values: ArrayLike) -> Array:
    tokens = _integers("values", values)
    return tokens if tokens.size else np.empty(0, np.int64)


def _offsets(given: ArrayLike, tokens: int) -> Numbers:
    offsets = _integers("offsets", given)
    if len(offsets) == 0:
        raise ValueError("offsets is empty; give each row's start, and then the last row's end")
    if len(falls := np.flatnonzero(offsets[1:] < offsets[:-1])):
        row = falls[0]
        raise ValueError(
            f"the offsets are out of order: row {row} would run from {offsets[row]} to "
            f"{offsets[row + 1]}. If these are lengths, pass np.cumsum([0, *lengths])"
        )
    if int(offsets[0]) < 0 or int(offsets[-1]) > tokens:
        raise ValueError(
            f"the offsets run from {offsets[0]} to {offsets[-1]}, but there are {tokens} tokens; "
            "the values are cut short or have another dtype, or the offsets count bytes"
        )
    return offsets.astype(np.int64, copy=False)


def _eos(eos_id: int, tokens: Array) -> int:
    eos_id, limits = integer("eos_id", eos_id), np.iinfo(tokens.dtype)
    if not limits.min <= eos_id <= limits.max:
        raise ValueError(f"eos_id is {eos_id}, which the values' dtype {tokens.dtype} can't hold")
    return eos_id
