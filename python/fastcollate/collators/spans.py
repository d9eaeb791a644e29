"""T5's span corruption."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.base.arguments import count
from fastcollate.base.protocols import Columns, Framework, Rows, TextTokenizer
from fastcollate.collators.shared.objective import RandomCollator, trimmed, widen
from fastcollate.collators.shared.packed import refuse
from fastcollate.collators.shared.pad_options import Joining, Task, pad_options_of, width_of
from fastcollate.collators.shared.reporter import REMOVE_PADDING
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.collators.shared.tokenizer_fields import eos_id_of
from fastcollate.collators.shared.vocabulary import id_of

_TASK = Task(has_objective=True, only=())


class Spans(NamedTuple):
    density: float
    mean_span: float
    sentinels: NDArray[np.int64]
    eos_id: int | None
    appends_eos: bool
    pad_id: float | None
    is_left: bool


@dataclass
class DataCollatorForSpanCorruption(RandomCollator):
    """Replaces random spans with `<extra_id_0>`, `<extra_id_1>`, ..., and makes them the labels.

    >>> collator = DataCollatorForSpanCorruption(t5_tokenizer, return_tensors="np")
    >>> batch = collator([t5_tokenizer("one two three four five")])
    >>> t5_tokenizer.convert_ids_to_tokens(batch.labels[0].tolist())
    ['<extra_id_0>', '▁five', '</s>']

    The input and the labels end with EOS if the row does. `append_eos=True` gives one to the rows
    that don't, such as the packs of `strategy="wrapped"`.
    """

    tokenizer: TextTokenizer
    noise_density: float = 0.15
    mean_span_length: float = 3.0
    _: KW_ONLY
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    per_example: bool = False
    pad_to_buckets: Sequence[int] | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    append_eos: bool = False
    layout: None = None

    def __post_init__(self) -> None:
        self._noise()
        self._sentinels()
        self._packed_layout()

    def _packed_layout(self) -> None:
        refuse(self.layout, "one attention_mask serves T5's encoder and its cross-attention")

    def raw_length(self, input_length: int, *, eos: bool = True) -> int:
        """The most tokens that a row may have for its input to be `input_length` long.

        Both lengths include the row's final EOS, unless `eos=False` says that it has none. With
        `append_eos`, such a row is one token shorter, to leave room for the EOS that it gets.

        >>> DataCollatorForSpanCorruption(t5_tokenizer).raw_length(512)
        569
        """
        wanted, noise = count("input_length", input_length), self._noise()
        lengths = range(2**31)
        gains_eos = bool(self.append_eos) and not eos
        found = bisect_right(
            lengths, wanted, key=lambda n: _native.corrupted_length(n, eos or gains_eos, *noise)
        )
        return found - 1 - gains_eos

    def _noise(self) -> tuple[float, float]:
        if not 0 < self.noise_density < 1:
            raise ValueError(f"noise_density must be above 0 and below 1, not {self.noise_density}")
        if not self.mean_span_length >= 1:
            raise ValueError(f"mean_span_length must be at least 1, not {self.mean_span_length}")
        return float(self.noise_density), float(self.mean_span_length)

    def _sentinel(self, number: int) -> int | None:
        return id_of(self.tokenizer, f"<extra_id_{number}>")

    def _sentinels(self, needed: float = 1) -> NDArray[np.int64]:
        def find() -> NDArray[np.int64]:
            found = map(self._sentinel, itertools.count())
            return np.fromiter(itertools.takewhile(lambda i: i is not None, found), np.int64)

        def has_grown(known: NDArray[np.int64]) -> bool:
            """Whether a needed sentinel was added. Ids never change, so the list only grows."""
            return len(known) < needed and self._sentinel(len(known)) is not None

        known = self._cached("sentinels", self.tokenizer, find, has_grown)
        if len(known) == 0:
            raise ValueError(
                "the tokenizer has no sentinels; add '<extra_id_0>', '<extra_id_1>' and so on "
                "with add_tokens(..., special_tokens=True)"
            )
        return known

    def _collator_spec(self) -> CollatorSpec:
        added = int(bool(self.append_eos))
        return replace(
            super()._collator_spec(), shortens=True, added_tokens=added, objective="masked"
        )

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        tokenizer, (density, mean_span) = self.tokenizer, self._noise()
        self._packed_layout()
        width, eos_id = width_of(self.pad_to_multiple_of, self.pad_to_buckets), eos_id_of(tokenizer)
        if self.append_eos and eos_id is None:
            raise ValueError("append_eos=True needs a tokenizer with an eos_token")
        # First joins the documents on one line. Only the corrupted ones are padded.
        options = pad_options_of(
            tokenizer,
            self._warn_once,
            fields=self.columns,
            removes_padding=self.remove_padding,
            join=_on_one_line,
        )
        placed = _native.place(rows, options, framework, _TASK)
        widen(placed.columns, framework)
        if (notes := placed.notes) is not None and options.pad_id == eos_id:
            self._report_padding(notes, REMOVE_PADDING)
        placed = trimmed(placed, tokenizer, options.pad_id)
        # Each of two roundings may add a span, and so may an EOS.
        sentinels = self._sentinels((placed.longest or 0) * density / mean_span + 3)
        appends = bool(self.append_eos)
        spans = Spans(
            density, mean_span, sentinels, eos_id, appends, options.pad_id, options.is_left
        )
        self._with_rng(framework, lambda draws: _native.corrupt_spans(placed, spans, width, draws))
        return {name: placed.columns[name] for name in ("input_ids", "attention_mask", "labels")}


def _on_one_line(pad_id: int | None) -> Joining:
    return Joining(pad_id=pad_id)
