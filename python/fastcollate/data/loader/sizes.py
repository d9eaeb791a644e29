"""Measures how many tokens each row will take in a batch, once it is collated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from fastcollate import _native
from fastcollate.base.errors import RowError, relocate
from fastcollate.base.progress import Progress
from fastcollate.base.protocols import Cell, CollateFn
from fastcollate.collators.inputs.row_fields import fields_of
from fastcollate.collators.shared.inferred_spec import joining_advice, own_pad_values, spec_of
from fastcollate.collators.shared.pad_options import Joining, PadOptions, Task
from fastcollate.collators.shared.parts import depth
from fastcollate.collators.shared.spec import Answers, CollatorSpec
from fastcollate.data.loader.settings import Settings
from fastcollate.data.sources.source import Numbers, Source, TokenColumn

_SEARCHED_FOR_PACKS = 16


class Sizes(NamedTuple):
    """Each row's length for `pack`, or its padded width for `max_tokens`."""

    # Counting only its ids and targets, for `old_plans`.
    of_ids: Numbers
    # Counting its widest column. The same array if the rows have no other sequences.
    widest: Numbers
    # Counting the collator's added tokens once in a row, for `old_plans`. `None` if that is the
    # same as counting them in each document.
    undercounted: Numbers | None = None


@dataclass(frozen=True)
class Sizer:
    """Measures rows for one collator and one loader's settings."""

    spec: CollatorSpec
    settings: Settings
    # Columns that the collator may pad to a width of their own.
    padded_alone: tuple[str, ...]
    # What to use instead of a collator that keeps rows apart.
    advice: str | None

    @classmethod
    def of(cls, collator: CollateFn, settings: Settings) -> Sizer:
        spec, advice = spec_of(collator), joining_advice(collator)
        if settings.pack is not None and spec.layout in ("padded", "stacked"):
            name = getattr(collator, "__name__", type(collator).__name__)
            instead = f"{advice}, or" if advice else "it has no packed layout, so"
            raise ValueError(
                f"pack joins rows, but {name} would keep them apart; {instead} pass max_tokens"
            )
        padded_alone = ("decoder_input_ids", *own_pad_values(collator))
        return cls(spec, settings, padded_alone, advice)

    def sizes(self, source: Source) -> Sizes | None:
        """Measures every row. Returns `None` if rows are batched by count, or there are none."""
        spec, pack, budget = self.spec, self.settings.pack, self.settings.max_tokens
        ids = TokenColumn((spec.audio or spec.ids,), spec.has_choices)
        if len(source) == 0:
            return None
        if pack is not None:
            return self._of_packed(source, ids, pack)
        if budget is None:
            return None
        if spec.layout == "packed" and spec.added_tokens:
            return self._of_packed(source, ids, budget)
        first = fields_of(source.take(np.zeros(1, np.int64))[0], spec.fields) or {}
        if spec.answers is not None:
            return self._of_answers(source, first, spec.answers, budget)
        if spec.reads_packs and spec.layout == "padded":
            self._refuse_packs(source, first)
        groups = list(_groups(first, spec.ids)) if spec.has_groups else []
        targets = [TokenColumn((name,)) for name in spec.targets if first.get(name) is not None]
        # Rows of groups need no plain ids.
        main = [*([] if groups and spec.ids not in first else [ids]), *targets]
        alone = self._alone(first, main + groups)
        columns, widths = main + groups + alone, []
        measured = source.lengths(columns)
        for column, (longest, sequences) in zip(columns, measured, strict=True):
            if column not in alone:
                width = sequences * self._padded(longest + spec.added_tokens, column)
            elif column.name.startswith("decoder_"):
                width = self._padded(longest, column)
            else:
                # A column as long as the ids is padded and cut with them.
                width = np.where(longest == measured[0].longest, 0, longest)
            _check_fit(width, budget, column, "tokens when padded", f"max_tokens={budget}")
            widths.append(width)
        of_ids = reduce(np.maximum, widths[: len(main) or None])
        return Sizes(of_ids, reduce(np.maximum, widths[len(main) :], of_ids))

    def _of_packed(self, source: Source, ids: TokenColumn, most: int) -> Sizes:
        """The sizes under a collator that joins rows, and may add tokens to each document."""
        lengths, added = source.lengths([ids])[0].longest, self.spec.added_tokens
        sizes = undercounted = lengths
        unit, limit = "tokens", f"pack={most}"
        if added:
            sizes = lengths + added * count_documents(source, lengths, self.spec)
            undercounted = lengths + added
            unit = f"tokens with the {added} that the collator may add to each document"
        if self.settings.pack is None:
            sizes, undercounted = self._padded(sizes, ids), self._padded(undercounted, ids)
            limit = f"max_tokens={most}"
        _check_fit(sizes, most, ids, unit, limit)
        is_same = sizes is undercounted or np.array_equal(sizes, undercounted)
        return Sizes(sizes, sizes, None if is_same else undercounted)

    def _of_answers(
        self, source: Source, row: Mapping[str, Cell], answers: Answers, budget: int
    ) -> Sizes:
        names = [answers.names[0], *(one for one in answers.names[1:] if row.get(one) is not None)]
        columns = [TokenColumn((name,)) for name in (*names, answers.prompt) if name is not None]
        lengths = [measured.longest for measured in source.lengths(columns)]
        longest = reduce(np.maximum, lengths[: len(names)]) + sum(lengths[len(names) :])
        sizes = answers.lines * self._padded(longest, columns[0])
        unit = "tokens in both lines" if answers.lines > 1 else "tokens with its prompt"
        _check_fit(sizes, budget, columns[0], unit, f"max_tokens={budget}")
        return Sizes(sizes, sizes)

    def _alone(self, row: Mapping[str, Cell], others: list[TokenColumn]) -> list[TokenColumn]:
        if self.spec.layout != "padded" or self.spec.has_choices:
            return []
        columns = (TokenColumn((name,)) for name in dict.fromkeys(self.padded_alone))
        known = {other.name for other in others}
        return [one for one in columns if one.name not in known and depth(row.get(one.name))]

    def _padded(self, lengths: Numbers, column: TokenColumn) -> Numbers:
        buckets, multiple = self.spec.width.buckets, self.spec.width.multiple
        if buckets is not None and not self.spec.shortens:
            most = -(-max(buckets) // multiple) * multiple
            kept = lengths if self.spec.cut is None else np.minimum(lengths, self.spec.cut)
            _check_fit(kept, most, column, "tokens", f"the largest of pad_to_buckets, {most}")
        return padded_widths(self.spec, lengths)

    def _refuse_packs(self, source: Source, first: Mapping[str, Cell]) -> None:
        """Raises if a sample of the rows has a pack, which a padding collator would split up.

        Such a batch takes documents × the longest document, which no row's size bounds.
        """
        if not first.keys() & {"seq_lengths", "position_ids", "attention_mask"}:
            return
        numbers = np.unique(np.linspace(0, len(source) - 1, _SEARCHED_FOR_PACKS, dtype=np.int64))
        for number, row in zip(numbers, source.take(numbers), strict=True):
            if column := _marks_documents(fields_of(row, self.spec.fields) or {}):
                instead = f"{self.advice}, or " if self.advice else ""
                raise RowError(
                    "the row is a pack, and the collator would give each of its documents a line, "
                    f"which max_tokens can't plan; {instead}pass batch_size alone",
                    number,
                    column,
                )


def padded_widths(spec: CollatorSpec, lengths: Numbers) -> Numbers:
    """The width of a batch whose longest row has each of these lengths."""
    pads, fixed, buckets, multiple = spec.width
    if spec.cut is not None:
        lengths = np.minimum(lengths, spec.cut)
    if not pads:
        return lengths
    if buckets is None:
        return _rounded_up(np.maximum(lengths, fixed or 0), multiple)
    widths = _rounded_up(np.sort(np.array(buckets, np.int64)), multiple)
    return widths[np.searchsorted(widths[:-1], lengths)]


def _rounded_up(widths: Numbers, multiple: int) -> Numbers:
    return -(-widths // multiple) * multiple


def _groups(row: Mapping[str, Cell], ids: str) -> Iterator[TokenColumn]:
    for name, cell in row.items():
        if isinstance(cell, Mapping) and ids in cell:
            path, cell = (name, ids), cell[ids]
            yield TokenColumn(path, depth(cell) == 2 and len(cell) > 1)
        elif str(name).endswith(f"_{ids}") and name != f"decoder_{ids}" and depth(cell):
            yield TokenColumn((name,), depth(cell) == 2 and len(cell) > 1)


def _marks_documents(row: Mapping[str, Cell]) -> str | None:
    """The column that shows the row to be a pack, unless a square mask keeps it on one line."""
    mask = np.asarray(1 if row.get("attention_mask") is None else row["attention_mask"]).squeeze()
    if mask.ndim > 1:
        return None
    if mask.dtype.kind in "iu" and len(np.unique(mask[mask > 0])) > 1:
        return "attention_mask"
    if np.size(row.get("seq_lengths", ())) > 1:
        return "seq_lengths"
    positions = np.asarray(row.get("position_ids")).squeeze()
    if positions.ndim != 1:
        return None
    real = positions[mask == 1] if mask.shape == positions.shape else positions
    return "position_ids" if (real[1:] < real[:-1]).any() else None


def _check_fit(sizes: Numbers, most: int, column: TokenColumn, unit: str, limit: str) -> None:
    if len(over := np.flatnonzero(sizes > most)):
        others = f" (and {len(over) - 1} more rows, up to {sizes.max()})" if len(over) > 1 else ""
        raise RowError(
            f"{sizes[over[0]]} {unit}{others}, more than {limit}; raise it, or truncate the rows",
            over[0],
            column.name,
        )


_ONLY_IDS = Task(has_objective=True, only=())
_TOKENS_AT_ONCE = 2**20
# Most datasets have an attention mask, but few number their documents in it. So a dataset with more
# tokens than this is scanned in full only if a sample of its rows has such a mask.
_TOKENS_ALWAYS_READ, _SAMPLED_ROWS = 2**26, 1024


def count_documents(source: Source, lengths: Numbers, spec: CollatorSpec) -> Numbers | int:
    """How many documents a collator finds in each row; or just 1 if no row is a pack."""
    first = fields_of(source.take(np.zeros(1, np.int64))[0], spec.fields) or {}
    if not first.keys() & {"seq_lengths", "position_ids"}:
        if "attention_mask" not in first:
            return 1
        if lengths.sum() > _TOKENS_ALWAYS_READ:
            sample = np.unique(np.linspace(0, len(source) - 1, _SAMPLED_ROWS, dtype=np.int64))
            if _counted(source, sample, lengths[sample], spec).max() == 1:
                return 1
    return _counted(source, np.arange(len(source)), lengths, spec)


def _counted(source: Source, numbers: Numbers, lengths: Numbers, spec: CollatorSpec) -> Numbers:
    """Counts each row's documents by joining the rows as a collator does, so the two agree."""
    options = PadOptions(spec.ids, 0, fields=spec.fields, joining=Joining())
    starts = np.flatnonzero(np.diff(np.cumsum(lengths + 1) // _TOKENS_AT_ONCE)) + 1
    counts = []
    with Progress("Counting documents", len(numbers)) as progress:
        for part in np.split(numbers, starts):
            try:
                placed = _native.place(source.take(part), options, "np", _ONLY_IDS)
            except RowError as error:
                if error.row is not None:
                    relocate(error, first_row=int(part[error.row]) - error.row)
                raise
            counts.append(np.bincount(placed.document_rows))
            progress.advance(len(part))
    return np.concatenate(counts)
