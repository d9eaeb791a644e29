"""The public `mix`, and which rows of a mixture make up an epoch.

Each part gives an endless sequence: all its rows, then all again in another order. An epoch takes
the next stretch of each sequence, so it can be found without going through the earlier ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from numbers import Rational, Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcollate.base.arguments import bounded
from fastcollate.base.protocols import Row
from fastcollate.collators.inputs.arrow_rows import row_numbers
from fastcollate.data.shuffling import permutation
from fastcollate.data.sources.joined import JoinedSource
from fastcollate.data.sources.kinds import Data, is_stream, source_of
from fastcollate.data.sources.source import Numbers, TokenColumn

# The most rows in an epoch, which is the most that the packing planner can take.
_MOST_ROWS = 2**32 - 1


def mix(
    parts: Sequence[Data],
    weights: Sequence[float],
    *,
    by: Literal["rows", "tokens"] = "rows",
    size: int | None = None,
) -> Mixture:
    """A dataset for `Loader` that draws on several others, each with its share of every epoch.

    No part repeats a row before it has given all of them. A part that an epoch uses only partly
    goes on with its other rows in the next.

    Args:
        parts: Map-style datasets, of any kinds that a `Loader` takes.
        weights: Each part's share. They need not add up to 1.
        by: Whether the shares are of rows or of tokens.
        size: An epoch's rows or tokens, as `by` says. By default it ends when a part runs out.

    Returns:
        The mixture. Its `passes` says how many times an epoch goes through each part.

    Example:
        >>> mixture = mix([["a", "b"], list("stuvwxyz")], [1, 2])
        >>> len(mixture), mixture.passes
        (6, (1.0, 0.5))
        >>> loader = Loader(mixture, "".join, batch_size=3)
        >>> list(loader), list(loader)
        (['sat', 'ubv'], ['wax', 'ybz'])
    """
    if not isinstance(parts, list | tuple) or not parts:
        raise ValueError(f"parts must be a list of datasets, not {parts!r:.80}")
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable):
        raise ValueError(f"weights must be a list with a number for each part, not {weights!r}")
    if len(weights := list(weights)) != len(parts):
        raise ValueError(f"there are {len(parts)} parts, but {len(weights)} weights")
    if not all(isinstance(w, Real) and 0 <= w < math.inf for w in weights) or not any(weights):
        raise ValueError(f"weights must be numbers of at least 0, and not all 0, not {weights}")
    if by not in ("rows", "tokens"):
        raise ValueError(f"by must be 'rows' or 'tokens', not {by!r}")
    for number, part in enumerate(parts):
        if isinstance(part, Mixture):
            raise ValueError(
                f"part {number} is a mixture; list its parts, and multiply the weights"
            )
        if is_stream(part):
            raise ValueError(
                f"part {number} is a stream, and mix needs numbered rows; mix streams with "
                "datasets.interleave_datasets"
            )
    size = None if size is None else bounded("size", size, 1)
    mixture = Mixture(tuple(parts), _scaled(weights), by, size)
    if by == "rows":
        _ = mixture._quotas  # Tokens are counted later, when the collator has named their column.
    return mixture


def _scaled(weights: Sequence[Any]) -> tuple[float, ...]:
    """The weights as floats of about 1 or less, however large or small they are."""
    exact = [_fraction(weight) for weight in weights]
    largest = max(exact)
    for number, weight in enumerate(exact):
        if 0 < weight < largest / 2**63:
            raise ValueError(
                f"part {number} has less than 2**-63 of the largest weight, so no epoch could have "
                "a row of it; raise its weight, or make it 0"
            )
    # Dividing by a power of two changes no rounding, so the shares are those of the weights.
    scale = Fraction(2) ** (largest.numerator.bit_length() - largest.denominator.bit_length())
    return tuple(float(weight / scale) for weight in exact)


def _fraction(number: Any) -> Fraction:
    if isinstance(number, Rational):  # NumPy's integers would overflow inside a `Fraction`.
        return Fraction(int(number.numerator), int(number.denominator))
    ratio = (number if isinstance(number, np.floating) else float(number)).as_integer_ratio()
    return Fraction(*ratio)


class Draw(NamedTuple):
    """An epoch's rows, with the parts evenly spread."""

    rows: Numbers
    # The places at which some part starts another pass over its rows. No row may move across one.
    restarts: Numbers


@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """What `mix` returns."""

    _parts: tuple[Data, ...]
    _weights: tuple[float, ...]
    _by: str
    _size: int | None
    # The collator's names for the ids, and for the items of rows that are tuples.
    _ids: str = "input_ids"
    _fields: Sequence[str] | None = None
    _source: JoinedSource = field(init=False)

    def __post_init__(self) -> None:
        sources = [source_of(part, self._fields) for part in self._parts]
        object.__setattr__(self, "_source", JoinedSource(sources))

    @property
    def passes(self) -> tuple[float, ...]:
        """How many times an epoch goes through each part: 0.5 is half of its rows, 3 all thrice."""
        pairs = zip(self._quotas, self._totals, strict=True)
        return tuple(quota / total if quota else 0.0 for quota, total in pairs)

    def __len__(self) -> int:
        """The rows of an epoch. With shares of tokens that varies, and this is the mean."""
        return round(sum(np.multiply(self.passes, np.diff(self._source.starts)).tolist()))

    def __repr__(self) -> str:
        passes = ", ".join(f"{count:.3g}" for count in self.passes)
        return f"<mixture of {sum(self._quotas):,} {self._by} an epoch; passes: {passes}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(mix, by=self._by, size=self._size), (self._parts, self._weights)  # type: ignore[arg-type]

    def __getitem__(self, key: tuple[int, int]) -> Row:
        """`mixture[part, row]`."""
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> list[Row]:
        if not all(isinstance(key, tuple) for key in keys):
            raise TypeError(
                "a mixture has other rows in each epoch, so they have no fixed numbers; give it to "
                "a Loader, to a DataLoader with that Loader's batch_sampler, or to a Trainer with "
                "attach(trainer, max_tokens=...) or pack"
            )
        parts, rows = np.array(keys, np.int64).reshape(-1, 2).T
        starts, parts = self._source.starts, row_numbers(parts, len(self._parts))
        if len(outside := np.flatnonzero((rows < 0) | (rows >= np.diff(starts)[parts]))):
            raise IndexError(f"part {parts[outside[0]]} has no row {rows[outside[0]]}")
        return self._source.take(starts[parts] + rows)

    def _first_rows(self, count: int) -> list[Row]:
        """About `count` rows that represent the mixture, taken from its parts in turn."""
        sizes = {at: len(part) for at, part in enumerate(self._source.parts) if self._weights[at]}
        rows = range(-(-count // len(sizes)))
        return self.__getitems__([(at, row) for row in rows for at in sizes if row < sizes[at]])

    def _keys(self, numbers: Numbers) -> list[tuple[int, int]]:
        parts, rows = self._source.locate(numbers)
        return list(zip(parts.tolist(), rows.tolist(), strict=True))

    def _as_source(self, fields: Sequence[str] | None) -> JoinedSource:
        return self._named(self._ids, fields)._source

    def _named(self, ids: str, fields: Sequence[str] | None) -> Mixture:
        is_same = (ids, fields) == (self._ids, self._fields)
        return self if is_same else replace(self, _ids=ids, _fields=fields)

    @cached_property
    def _lengths(self) -> list[Numbers] | None:
        """The row lengths of each part if the shares are of tokens; otherwise `None`."""
        if self._by == "rows" or len(self._source) == 0:
            return None
        (lengths,) = self._source.lengths([TokenColumn((self._ids,))])
        return np.split(lengths.longest, self._source.starts[1:-1])

    @cached_property
    def _totals(self) -> list[int]:
        if self._lengths is None:
            return list(map(len, self._source.parts))
        return [int(lengths.sum()) for lengths in self._lengths]

    @cached_property
    def _quotas(self) -> list[int]:
        """The rows or tokens that each part gives in an epoch."""
        shares = np.divide(self._weights, max(self._weights))
        shares, totals = shares / math.fsum(shares), np.array(self._totals)
        if len(empty := np.flatnonzero((shares > 0) & (totals == 0))):
            raise ValueError(f"part {empty[0]} has no {self._by}; leave it out")
        size = self._size or float((totals[shares > 0] / shares[shares > 0]).min())
        if (
            size * (shares * np.diff(self._source.starts) / np.maximum(totals, 1)).sum()
            > _MOST_ROWS
        ):
            raise ValueError(f"an epoch would have more than {_MOST_ROWS:,} rows; lower size")
        if self._size is None:
            quotas = np.rint(shares * size)
        else:
            quotas = np.floor(shares * size)
            quotas[
                np.argsort(quotas - shares * size, kind="stable")[: int(size - quotas.sum())]
            ] += 1
        if len(unseen := np.flatnonzero((shares > 0) & (quotas == 0))):
            raise ValueError(
                f"part {unseen[0]} would get none of an epoch's {round(size):,} {self._by}; pass "
                f"size={math.ceil(1 / shares[unseen].min())} or more, or raise its weight"
            )
        return [int(quota) for quota in quotas]

    def _draw(self, epoch: int, seed: int | None) -> Draw:
        """Chooses an epoch's rows. Without a seed, each part's rows keep their stored order."""
        rows, times, restarts, count = [], [], [], 0
        for part in np.flatnonzero(self._quotas).tolist():
            for nth, (own, when) in enumerate(self._stretches(part, epoch, seed)):
                restarts += [count] if nth and len(own) else []
                rows.append(own + self._source.starts[part])
                times.append(when)
                count += len(own)
        order = np.concatenate(times).argsort(kind="stable")
        is_restart = np.zeros(count, bool)
        is_restart[restarts] = True
        return Draw(np.concatenate(rows)[order], np.flatnonzero(is_restart[order]))

    def _stretches(
        self, part: int, epoch: int, seed: int | None
    ) -> Iterator[tuple[Numbers, NDArray[np.float64]]]:
        """Yields each pass over a part: its rows, and how far into the epoch each is (0 to 1)."""
        quota, total, count = self._quotas[part], self._totals[part], len(self._source.parts[part])
        start = epoch * quota
        for number in range(start // total, -(-(start + quota) // total)):
            rows = np.arange(count) if seed is None else permutation(count, seed, number, 0, part)
            # The epoch's bounds, counted from this pass's beginning.
            low = start - number * total
            high = low + quota
            if self._lengths is None:
                first, last = max(low, 0), min(high, total)
                middles = np.arange(first, last) + 0.5
            else:
                # A row belongs to the epoch in which its first token falls.
                lengths = self._lengths[part][rows]
                firsts = np.cumsum(lengths) - lengths
                first, last = firsts.searchsorted([low, high + (high >= total)]).tolist()
                middles = firsts[first:last] + lengths[first:last] / 2
            yield rows[first:last], (middles - low) / quota
