"""The public `TokenRows`: a dataset over a flat run of tokens."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastcollate.base.arguments import bounded, flag, integer
from fastcollate.base.errors import warn
from fastcollate.base.protocols import Array, Row
from fastcollate.collators.inputs.arrow_rows import ArrowRows, InPlace, row_numbers
from fastcollate.data.sources.indexed import IndexedSource
from fastcollate.data.sources.source import Numbers, Source
from fastcollate.data.token_files import formats, headers
from fastcollate.data.token_files.formats import Paths
from fastcollate.data.token_files.shards import Shards, Tokens, arrays_of, concatenate
from fastcollate.data.token_files.slices import Slices, document_offsets


class TokenRows(Sequence[Row]):
    """A dataset whose row `i` is `{"input_ids": values[offsets[i]:offsets[i + 1]]}`.

    Collators read it in place, through a `Loader` or a `DataLoader`. A mapped file goes to worker
    processes by its name.

    Args:
        values: A 1-D array or `np.memmap` of any integer dtype, or a list of them, which stands
            for their concatenation. No token is copied.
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
        bounds = _offsets(offsets, len(tokens))
        _warn_of_header(tokens[bounds[0] :])
        self._slices = Slices(tokens, bounds)

    @classmethod
    def split(
        cls, values: ArrayLike, eos_id: int | None = None, *, bos_id: int | None = None
    ) -> TokenRows:
        """A row for each document, with the `eos_id` that ends it or the `bos_id` that begins it.

        The last document may lack its `eos_id`, and the first its `bos_id`.

        >>> [row["input_ids"].tolist() for row in TokenRows.split([7, 8, 0, 9, 0, 5], eos_id=0)]
        [[7, 8, 0], [9, 0], [5]]
        >>> [row["input_ids"].tolist() for row in TokenRows.split([0, 7, 8, 0, 9], bos_id=0)]
        [[0, 7, 8], [0, 9]]
        """
        tokens = _tokens(values)
        marker, is_bos = _marker(tokens, eos_id, bos_id)
        if marker is None:
            raise ValueError(
                "pass eos_id, the id that ends each document, or bos_id, the id that begins it"
            )
        _warn_of_header(tokens)
        offsets = document_offsets(tokens, marker, is_bos)
        if len(offsets) == 2 and tokens[0 if is_bos else -1] != marker:
            warn(
                f"none of the {len(tokens):,} tokens is {'bos_id' if is_bos else 'eos_id'}="
                f"{marker}, so all are one row; check the id, and that the dtype is really "
                f"{tokens.dtype}"
            )
        return cls._of(Slices(tokens, offsets))

    @classmethod
    def windows(
        cls, values: ArrayLike, length: int, *, eos_id: int | None = None, bos_id: int | None = None
    ) -> TokenRows:
        """Rows of `length` tokens each, across documents. A shorter rest at the end is left out.

        With `eos_id` or `bos_id` each row is a pack: `seq_lengths` has the lengths of its
        documents, so that a collator with `layout=Packed()` keeps them apart.

        >>> rows = TokenRows.windows([7, 8, 0, 9, 9, 0, 5, 5, 5], 4, eos_id=0)
        >>> len(rows), rows[0]
        (2, {'input_ids': array([7, 8, 0, 9]), 'seq_lengths': [3, 1]})
        """
        tokens, length = _tokens(values), bounded("length", length, 1, bits=31)
        if length > len(tokens):
            raise ValueError(f"length is {length}, but there are only {len(tokens)} tokens")
        marker, is_bos = _marker(tokens, eos_id, bos_id)
        _warn_of_header(tokens)
        return cls._of(Slices(tokens, length, marker, is_bos))

    @classmethod
    def from_files(
        cls, paths: Paths, dtype: DTypeLike | None = None, *, documents: bool = False
    ) -> TokenRows:
        """The rows of one or more token files, which are mapped and not loaded.

        It reads the formats of Megatron, fairseq, datatrove, llm.c and NumPy, and flat files. A
        file that does not say where its rows are is one row: pass the result's `values` to `split`
        or `windows`.

        Args:
            paths: A path or a glob pattern, or a list of them. A pattern's files are sorted.
            dtype: The tokens' dtype, for files with no header and no index.
            documents: Joins the sequences of each document in a Megatron file into one row.

        Raises:
            ValueError: A file is cut short, damaged or not supported, or the dtypes differ.

        Example:
            >>> import pathlib, tempfile
            >>> folder = pathlib.Path(tempfile.mkdtemp())
            >>> np.array([7, 8, 0, 9], np.uint16).tofile(folder / "train_0.bin")
            >>> np.array([9, 0], np.uint16).tofile(folder / "train_1.bin")
            >>> tokens = TokenRows.from_files(folder / "train_*.bin", np.uint16).values
            >>> [row["input_ids"].tolist() for row in TokenRows.split(tokens, eos_id=0)]
            [[7, 8, 0], [9, 9, 0]]
        """
        return cls._of(Slices(*formats.read(paths, dtype, flag("documents", documents))))

    @classmethod
    def from_megatron(cls, prefix: Paths, *, documents: bool = False) -> TokenRows:
        """The sequences in `prefix.bin` and `prefix.idx`, from Megatron, datatrove or fairseq.

        Args:
            prefix: The files' path without its ending, or a list of such paths.
            documents: Joins the sequences of each document into one row.

        Raises:
            ValueError: A file is cut short, damaged or not supported, or the dtypes differ.
        """
        return cls._of(Slices(*formats.read_megatron(prefix, flag("documents", documents))))

    def chunked(self, length: int) -> TokenRows:
        """The same tokens, with each row of more than `length` cut into several.

        >>> rows = TokenRows([7, 7, 7, 7, 7, 9], [0, 5, 6]).chunked(2)
        >>> [row["input_ids"].tolist() for row in rows]
        [[7, 7], [7, 7], [7], [9]]
        """
        return self._of(self._slices.chunked(bounded("length", length, 1, bits=31)))

    @property
    def values(self) -> Tokens:
        """The array that the rows are slices of, read-only.

        For several shards it is a stand-in for their concatenation, which can be indexed, sliced
        and passed to `split` or `windows` without a copy.
        """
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_slices": self._slices.pickled()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if not isinstance(self._slices, Slices):  # An older pickle has the object itself.
            self._slices = Slices.unpickled(attributes["_slices"])

    def _in_place(self) -> InPlace | None:
        return self._slices.in_place(np.arange(len(self), dtype=np.int64))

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
            f"{name} is a path; open it with TokenRows.from_files(paths, dtype), and use the "
            "result or its .values, or map it with np.memmap(path, dtype, 'r')"
        )
    if isinstance(given, TokenRows):
        raise ValueError(f"{name} is a TokenRows; pass its .values")
    if np.ma.is_masked(given):
        raise ValueError(f"{name} has masked numbers; fill them in")
    array = np.asarray(given)
    if array.ndim != 1:
        raise ValueError(f"{name} has the shape {array.shape}; give one axis, as reshape(-1) does")
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"{name} has the dtype {array.dtype}; give integers")
    return array


def _tokens(values: ArrayLike) -> Tokens:
    if isinstance(values, Shards):
        return values
    first = values[0] if isinstance(values, list | tuple) and values else None
    is_array = getattr(first, "ndim", 0) > 0
    if not (is_array or isinstance(first, str | os.PathLike | TokenRows)):
        tokens = _integers("values", values)
        return tokens if tokens.size else np.empty(0, np.int64)
    arrays, names = [], []
    for at, shard in enumerate(cast(Sequence[ArrayLike], values)):
        name = f"values[{at}]"
        own = shard.arrays if isinstance(shard, Shards) else [_integers(name, shard)]
        arrays += own
        names += [name] * len(own)
    return _tokens(concatenate(arrays, names))


def _warn_of_header(tokens: Tokens) -> None:
    """Warns if the tokens include a file's header.

    The header is not skipped: that would change the rows, and a saved state would no longer resume.
    """
    if kind := next(filter(None, map(headers.header_kind, arrays_of(tokens))), None):
        warn(
            f"the values include the header of a file from {kind}, which will be trained on as "
            "tokens; pass TokenRows.from_files(paths).values, which leaves it out"
        )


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
    if offsets.dtype.str[1:] == "u8" and offsets[0] > 0:
        warn(
            f"the offsets start at {offsets[0]}, so the tokens before that are in no row. If they "
            "are datatrove's .ds.index, which has no leading 0, use TokenRows.from_files with the "
            ".ds file. If you mean to skip those tokens, pass offsets.astype(np.int64)"
        )
    return offsets.astype(np.int64, copy=False)


def _marker(tokens: Tokens, eos_id: int | None, bos_id: int | None) -> tuple[int | None, bool]:
    """The id that separates documents, if one is given, and whether it begins them."""
    if eos_id is None and bos_id is None:
        return None, False
    if eos_id is not None and bos_id is not None:
        raise ValueError("pass eos_id or bos_id, not both; either one finds the documents")
    is_bos = bos_id is not None
    name, given = ("bos_id", bos_id) if is_bos else ("eos_id", eos_id)
    marker, limits = integer(name, given), np.iinfo(tokens.dtype)
    if not limits.min <= marker <= limits.max:
        raise ValueError(f"{name} is {marker}, which the values' dtype {tokens.dtype} can't hold")
    if not is_bos and len(tokens) and tokens[0] == marker and tokens[-1] != marker:
        warn(
            f"eos_id={marker} is the first token and not the last, so it seems to begin each "
            f"document, as in llm.c's shards. Pass bos_id={marker} to keep it with the document "
            "that follows, or values[1:] to let it end the one before"
        )
    return marker, is_bos
