"""T5's span corruption."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.collation.needs import Needs
from fastcollate.collation.objective import RandomCollator, trimmed, widen
from fastcollate.collation.pad_options import pad_options_of, width_of
from fastcollate.collation.traits import eos_id_of
from fastcollate.options import count


class Spans(NamedTuple):
    density: float
    mean_span: float
    sentinels: NDArray[np.int64]
    eos_id: int | None
    pad_id: int | None
    is_left: bool


@dataclass
class DataCollatorForSpanCorruption(RandomCollator):
    """Replaces random spans with `<extra_id_0>`, `<extra_id_1>`, ..., and makes them the labels.

    >>> collator = DataCollatorForSpanCorruption(t5_tokenizer, return_tensors="np")
    >>> batch = collator([t5_tokenizer("one two three four five")])
    >>> t5_tokenizer.convert_ids_to_tokens(batch.labels[0].tolist())
    ['<extra_id_0>', '▁five', '</s>']
    """

    tokenizer: Any
    noise_density: float = 0.15
    mean_span_length: float = 3.0
    _: KW_ONLY
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    per_example: bool = False
    pad_to_buckets: Sequence[int] | None = None
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._noise()
        self._sentinels()

    def raw_length(self, input_length: int, *, eos: bool = True) -> int:
        """The most tokens that a row may have for its input to be `input_length` long.

        Both lengths include the row's final EOS, unless `eos=False` says that it has none.

        >>> DataCollatorForSpanCorruption(t5_tokenizer).raw_length(512)
        569
        """
        wanted, noise = count("input_length", input_length), self._noise()
        lengths = range(2**31)
        found = bisect_right(
            lengths, wanted, key=lambda n: _native.corrupted_length(n, eos, *noise)
        )
        return found - 1

    def _noise(self) -> tuple[float, float]:
        if not 0 < self.noise_density < 1:
            raise ValueError(f"noise_density must be above 0 and below 1, not {self.noise_density}")
        if not self.mean_span_length >= 1:
            raise ValueError(f"mean_span_length must be at least 1, not {self.mean_span_length}")
        return float(self.noise_density), float(self.mean_span_length)

    def _sentinel(self, number: int) -> int | None:
        """`None` if the tokenizer lacks it. It answers with its unknown token then."""
        token = f"<extra_id_{number}>"
        index: int | None = self.tokenizer.convert_tokens_to_ids(token)
        is_known = index is not None and self.tokenizer.convert_ids_to_tokens(index) == token
        return index if is_known else None

    def _sentinels(self, needed: float = 1) -> NDArray[np.int64]:
        def find() -> NDArray[np.int64]:
            found = map(self._sentinel, itertools.count())
            return np.fromiter(itertools.takewhile(lambda i: i is not None, found), np.int64)

        def has_grown(known: NDArray[np.int64]) -> bool:
            """Tokens keep their ids, so the list can only grow at its end."""
            return len(known) < needed and self._sentinel(len(known)) is not None

        known = self._cached("sentinels", self.tokenizer, find, has_grown)
        if len(known) == 0:
            raise ValueError(
                "the tokenizer has no sentinels; add '<extra_id_0>', '<extra_id_1>' and so on "
                "with add_tokens(..., special_tokens=True)"
            )
        return known

    def _needs(self) -> Needs:
        return replace(super()._needs(), shortens=True, objective="masked")

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        layout = pad_options_of(self.tokenizer, self._warn_once, fields=self.columns)
        density, mean_span = self._noise()
        width = width_of(self.pad_to_multiple_of, self.pad_to_buckets)
        padded = self._padded_rows(
            rows, layout._replace(pad_id=0, adds_mask=False), framework, "ids_only"
        )
        widen(padded.columns, framework)
        padded = trimmed(padded, self.tokenizer, layout)
        # Each of two roundings may add a span.
        sentinels = self._sentinels(padded.columns["input_ids"].shape[1] * density / mean_span + 2)
        eos_id = eos_id_of(self.tokenizer)
        spans = Spans(density, mean_span, sentinels, eos_id, layout.pad_id, layout.is_left)
        self._with_draws(
            framework, lambda draws: _native.corrupt_spans(padded, spans, width, draws)
        )
        return {name: padded.columns[name] for name in ("input_ids", "attention_mask", "labels")}
