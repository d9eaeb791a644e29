"""The public `describe`, which turns a survey of the rows into figures."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, cast

import numpy as np

from fastcollate.base.arguments import bounded, flag
from fastcollate.base.protocols import Array, CollateFn, Row
from fastcollate.collators.inputs import row_fields
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.data.loader.grouping import RowGroups
from fastcollate.data.loader.loader import check_collator
from fastcollate.data.mixture import Mixture
from fastcollate.data.shuffling import permutation
from fastcollate.data.sources.indexed import IndexedSource
from fastcollate.data.sources.kinds import Data, is_stream, source_of
from fastcollate.data.sources.source import Numbers, Source
from fastcollate.inspection import isolation
from fastcollate.inspection.costs import calls, costs_of
from fastcollate.inspection.description import Description
from fastcollate.inspection.description_text import PERCENTILES
from fastcollate.inspection.detokenizer import Decoder, tokenizer_in
from fastcollate.inspection.sequences import LABELLED, LAST_LABEL, TOKENS, LabelKind
from fastcollate.inspection.survey import LIMIT, UNPADDED, Survey

_STREAM_ROWS, _EXAMPLES, _BARS = 10_000, 5, 8
_GENERATING = ("causal", "shifted", "text")


def describe(
    rows: Data,
    collator: CollateFn,
    batch_size: int = 8,
    *,
    tokenizer: Any = None,
    shuffle: bool = False,
    max_rows: int | None = None,
) -> Description:
    """Runs a collator over the data, and reports what training would get. Print the result.

    It changes neither the collator nor any seed. Warnings and bad rows go into the report.

    >>> rows = [{"input_ids": [7] * n, "labels": [-100] * 4 + [7] * (n - 4)} for n in (6, 9, 5)]
    >>> collator = DataCollatorForSeq2Seq(tokenizer, max_length=6, truncation=True)
    >>> found = describe(rows, collator, batch_size=2)
    >>> found.rows, found.truncated, list(found.examples["truncated"])
    (3, 1, [1])

    Args:
        rows: Any data that a `Loader` takes.
        collator: Any collator that makes a dict of columns.
        batch_size: The rows in a batch.
        tokenizer: Names the EOS and the pad token, for a collator that has no tokenizer.
        shuffle: Batches the rows in a random order, as a `Trainer` does.
        max_rows: Reads only so many: a random sample, or the first of a stream. For a stream the
            default is 10,000.

    Returns:
        A report whose fields include the counts `rows`, `truncated`, `without_labels` and
        `without_eos_label`, and `examples` with a few rows of each kind.
    """
    check_collator(collator)
    batch_size, shuffle = bounded("batch_size", batch_size, 1), flag("shuffle", shuffle)
    max_rows = None if max_rows is None else bounded("max_rows", max_rows, 1)
    spec, own = spec_of(collator), inspect.unwrap(collator)
    holders = tokenizer, getattr(own, "tokenizer", None), getattr(own, "processor", None)
    tokenizer = tokenizer_in(next((one for one in holders if one is not None), None))
    with isolation.isolated():
        source, numbers, total = _rows_to_read(rows, spec, max_rows)
        if shuffle:
            numbers = numbers[permutation(len(numbers), 0, 0, 0)]
        survey = Survey(source, collator, spec, tokenizer)
        survey.run(
            RowGroups(numbers, np.append(np.arange(0, len(numbers), batch_size), len(numbers)))
        )
        findings = _Findings(survey, spec, isolation.is_built_in(collator), tokenizer)
        kinds = findings.rows_by_kind()
        examples = {kind: _examples(source, survey.numbers[found]) for kind, found in kinds.items()}
    lengths, totals = findings.lengths[~survey.is_bad], survey.totals
    is_causal = findings.kind in ("causal", "shifted") or spec.answers is not None
    costs = costs_of(survey, own, spec, batch_size, is_causal)
    return Description(
        rows=len(survey.numbers),
        total_rows=total,
        truncated=int(kinds["truncated"].sum()),
        without_labels=int(kinds["without_labels"].sum()),
        without_eos_label=int(kinds["without_eos_label"].sum()),
        bad=survey.bad_count,
        examples=examples,
        errors=dict(sorted(survey.errors.items())),
        warnings=survey.warnings,
        percentiles=_percentiles(lengths) if survey.sequences else {},
        histogram=_histogram(lengths),
        cuts=_cuts(lengths),
        padding=totals.padding,
        labelled=totals.labelled_share,
        shared=totals.shared / max(totals.tokens, 1),
        _costs=costs,
        _calls=calls(costs, own, spec),
        _all_tokens=int(lengths.sum()),
        _is_stream=is_stream(rows),
        _notes=tuple(findings.notes(is_used_up=is_stream(rows) and isinstance(rows, Iterator))),
    )


def _rows_to_read(
    data: Data, spec: CollatorSpec, most: int | None
) -> tuple[Source, Numbers, int | None]:
    """The source, the indices of the rows to read, and the rows in an epoch if that is known."""
    if is_stream(data):
        most = most or _STREAM_ROWS
        first = list(map(row_fields.copy_of, islice(cast(Iterable[Row], data), most)))
        total = len(first) if len(first) < most else None
        return IndexedSource(first, spec.fields), np.arange(len(first)), total
    mixture = data._named(spec.ids, spec.fields) if isinstance(data, Mixture) else None
    source = source_of(data if mixture is None else mixture, spec.fields)
    numbers = np.arange(len(source)) if mixture is None else mixture._draw(0, None).rows
    if most is None or most >= len(numbers):
        return source, numbers, len(numbers)
    return source, numbers[np.sort(permutation(len(numbers), 0, 0, 1)[:most])], len(numbers)


def _examples(source: Source, numbers: Numbers) -> dict[int, Row]:
    def read(number: int) -> Row:
        try:
            return source.take(np.array([number]))[0]
        except Exception:  # That is why it is a bad row.
            return None

    return {number: read(number) for number in np.unique(numbers)[:_EXAMPLES].tolist()}


class _Findings:
    """What a survey shows of each row that it read."""

    def __init__(
        self, survey: Survey, spec: CollatorSpec, is_built_in: bool, tokenizer: Any
    ) -> None:
        self._survey, self._tokenizer = survey, tokenizer
        self._eos_id = getattr(tokenizer, "eos_token_id", None)
        self._truncated = np.zeros(len(survey.numbers), bool)
        # A row's length is that of its longest sequence, before any truncation.
        self.lengths = np.zeros(len(survey.numbers), np.int64)
        for table in survey.sequences.values():
            given, kept = table[:, UNPADDED], table[:, TOKENS]
            if is_built_in:
                is_cut = (given > kept) & (kept >= (np.inf if spec.cut is None else spec.cut))
            else:
                is_cut = (given > np.maximum(table[:, LIMIT], kept)) & (not spec.shortens)
            self._truncated |= is_cut
            self.lengths = np.maximum(self.lengths, np.where(is_cut | spec.shortens, given, kept))
        # The sequence that has the labels, and what they are.
        name = next((name for name in survey.kinds if name in survey.sequences), None)
        self._labelled = None if name is None else survey.sequences[name]
        self.kind = None if name is None else _usual_kind(survey.kinds[name], spec)

    def rows_by_kind(self) -> dict[str, Array]:
        is_good = ~self._survey.is_bad
        unlabelled = without_eos = np.zeros_like(is_good)
        if self._labelled is not None:
            unlabelled = is_good & (self._labelled[:, LABELLED] == 0)
            if self.kind in _GENERATING:
                without_eos = unlabelled | self._ends_otherwise()
        return {
            "truncated": is_good & self._truncated,
            "without_labels": unlabelled,
            "without_eos_label": without_eos,
            "bad": ~is_good,
        }

    def _ends_otherwise(self) -> Array:
        is_good = ~self._survey.is_bad
        if self._labelled is None or self._eos_id is None or self.kind not in _GENERATING:
            return np.zeros_like(is_good)
        ends_otherwise: Array = is_good & (self._labelled[:, LAST_LABEL] != self._eos_id)
        return ends_otherwise

    def notes(self, is_used_up: bool) -> Iterator[str]:
        survey = self._survey
        if survey.bad_count == len(survey.numbers) > 0:
            yield "The collator refused every row that was read."
        elif len(survey.numbers) and not survey.sequences:
            yield "The batches have no token ids."
        elif survey.sequences and not any(t[:, UNPADDED].any() for t in survey.sequences.values()):
            yield "The rows have no token ids, so truncation in the collator can't be seen."
        if survey.sequences and self._labelled is None and not survey.has_row_labels:
            yield "The batches have no labels, so none were checked."
        if self.kind in _GENERATING and self._eos_id is None:
            why = "pass tokenizer=" if self._tokenizer is None else "the tokenizer has none"
            yield f"The labels were not checked for an EOS; {why}."
        if (ends_otherwise := self._ends_otherwise()).any():
            yield "A model learns to stop only from rows whose labels end with the EOS."
            yield from self._usual_ending(ends_otherwise & ~self._truncated)
        longest = int(self.lengths.max(initial=0))
        at_longest = int((self.lengths == longest).sum())
        if max(len(self.lengths) / 10, 2) < at_longest < len(self.lengths) and not survey.has_packs:
            yield (
                f"{at_longest:,} rows have exactly {longest:,} tokens, and none has more. "
                "They may have been cut when they were tokenized."
            )
        if is_used_up:
            yield "The stream is an iterator, so the rows that were read are gone from it."

    def _usual_ending(self, rows: Array) -> Iterator[str]:
        """Yields a note if most of these rows end with the same label, which is not the EOS.

        A chat template may end its turns with another token than the tokenizer's EOS.
        """
        assert self._labelled is not None
        for usual, count in Counter(self._labelled[rows, LAST_LABEL].tolist()).most_common(1):
            if count > max(rows.sum() / 2, 1) and usual >= 0 and hasattr(self._tokenizer, "decode"):
                last, eos = map(Decoder(self._tokenizer).name, (usual, self._eos_id or 0))
                yield f"In {count:,} rows the last label is {last!r}, but the EOS is {eos!r}."


def _usual_kind(kinds: Counter[LabelKind | None], spec: CollatorSpec) -> LabelKind | None:
    if spec.objective == "masked":
        return "masked"
    if kind := kinds.most_common(1)[0][0]:
        return kind
    return "causal" if spec.objective == "causal" or spec.targets or spec.answers else None


def _percentiles(lengths: Numbers) -> dict[int, int]:
    if len(lengths) == 0:
        return {}
    found = np.percentile(lengths, list(PERCENTILES), method="inverted_cdf")
    return dict(zip(PERCENTILES, map(int, found), strict=True))


def _histogram(lengths: Numbers) -> dict[int, int]:
    """The rows in each bin of lengths, by its start. The last bin takes the longest 1% too."""
    if not len(lengths):
        return {}
    least, most = int(lengths.min()), _percentiles(lengths)[99]
    widths = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    width = next(one for one in widths if most // one - least // one < _BARS + 2)
    rows = np.bincount(np.minimum(lengths, most) // width - least // width).tolist()
    return {(least // width + at) * width: count for at, count in enumerate(rows)}


def _cuts(lengths: Numbers) -> dict[int, tuple[int, int]]:
    """The rows and tokens that each likely `max_length` would cut.

    It tries up to six powers of two, from below the median to the first that cuts nothing.
    """
    if not len(lengths):
        return {}
    first = max(_percentiles(lengths)[50] - 1, 1).bit_length() - 1
    last = max(int(lengths.max()) - 1, 1).bit_length()
    limits = [2**power for power in range(first, last + 1)]
    return {
        limit: (int((lengths > limit).sum()), int((lengths - limit).clip(0).sum()))
        for limit in sorted({*limits[:5], limits[-1]})
    }
