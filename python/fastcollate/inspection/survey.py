"""Collates an epoch's batches, and records what becomes of each row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.progress import Progress
from fastcollate.base.protocols import CollateFn, Row
from fastcollate.collators.inputs import row_fields
from fastcollate.collators.shared.draws import BatchSeed
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.data.loader.grouping import RowGroups
from fastcollate.data.sources.source import Numbers, Source
from fastcollate.inspection import isolation
from fastcollate.inspection.sequences import (
    LABELLED,
    LAST_LABEL,
    LINE,
    TOKENS,
    LabelKind,
    TokenLines,
    Totals,
    sequences_of,
    special_ids,
)

# The fields that are recorded for each sequence of a row, after the first three of
# `Contents.documents`. GIVEN and UNPADDED are its length in the data, with and without any padding
# that it came with. LIMIT is the longest that any sequence of its batch can have been. LINES is its
# number of lines in the batch.
GIVEN, UNPADDED, LIMIT, LINES = range(3, 7)
# If the first this many rows all fail, the fault is not in the rows, and the survey stops.
_MOST_FAILURES_AT_FIRST = 1000
_KEPT_ERRORS = 5


class Survey:
    """Collates batches, and records each row's lengths, labels and errors.

    A row's *place* is its index among the rows read, and its *number* is its index in the data.
    """

    def __init__(
        self, source: Source, collator: CollateFn, spec: CollatorSpec, tokenizer: Any
    ) -> None:
        self._source, self._collator, self._spec = (
            source,
            isolation.copy_of(collator),
            spec,
        )
        self._is_built_in = isolation.is_built_in(collator)
        layout = getattr(collator, "layout", None) or collator
        self._special = special_ids(tokenizer, getattr(layout, "pad_token_id", None))
        self._eos_id = getattr(tokenizer, "eos_token_id", None)
        self._capacity = self.steps = self.bad_count = 0
        self.numbers: Numbers = np.zeros(0, np.int64)
        self.totals = Totals()
        # For each sequence of the batches, a table with a line for each place.
        self.sequences: dict[str, Numbers] = {}
        # For each sequence, how many labels of each kind it had.
        self.kinds: dict[str, Counter[LabelKind | None]] = defaultdict(Counter)
        self.is_bad = np.zeros(0, bool)
        self.has_row_labels = self.has_packs = False
        self.errors: dict[int, str] = {}
        self.warnings: tuple[str, ...] = ()

    def run(self, batches: RowGroups) -> None:
        self.numbers, offsets = batches.rows, batches.offsets.tolist()
        self._capacity, self.is_bad = offsets[-1], np.zeros(offsets[-1], bool)
        places, end = np.arange(offsets[-1]), 0
        progress = Progress("Describing", offsets[-1])
        with isolation.isolated() as self._log, progress:
            for self._batch, end in enumerate(offsets[1:]):
                start = offsets[self._batch]
                try:
                    self._add(slice(start, end))
                except Exception:
                    self._add_despite_errors(places[start:end])
                progress.advance(end - start)
                if self.bad_count == end >= _MOST_FAILURES_AT_FIRST:
                    break
        self.warnings = self._log.messages
        self.numbers, self.is_bad = self.numbers[:end], self.is_bad[:end]
        self.sequences = {name: table[:end] for name, table in self.sequences.items()}

    def _collate(self, places: slice | Numbers) -> tuple[list[Row], list[TokenLines]]:
        self._log.rows = numbers = self.numbers[places]
        rows = self._source.take(numbers)
        # Some of transformers' collators write into their rows.
        given = rows if self._is_built_in else list(map(row_fields.copy_of, rows))
        batch = BatchSeed(0, 0, self._batch).collate(self._collator, given)
        if not isinstance(batch, Mapping):
            raise ValueError(f"the collator made a {type(batch).__name__}, not a dict of columns")
        if self._spec.ids != "input_ids" and self._spec.ids in batch and not self._spec.audio:
            batch = {**batch, "input_ids": batch[self._spec.ids]}
        if not self.has_row_labels:
            self.has_row_labels = batch.get("labels", batch.get("label")) is not None
        return rows, sequences_of(batch, self._special)

    def _add(self, places: slice | Numbers) -> None:
        rows, sequences = self._collate(places)
        if not self._record(places, rows, sequences):
            # Where the batch doesn't show which tokens are whose, each row is collated by itself.
            for place in np.arange(self._capacity)[places] if len(rows) > 1 else ():
                self._record(slice(place, place + 1), *self._collate(slice(place, place + 1)))
        self.totals, self.steps = self.totals.plus(sequences), self.steps + 1
        for one in sequences:
            if one.labels is not None:
                self.kinds[one.name][one.kind] += one.contents.labelled

    def _record(
        self, places: slice | Numbers, rows: list[Row], sequences: list[TokenLines]
    ) -> bool:
        for one, given in zip(sequences, self._given_lengths(rows, sequences), strict=True):
            if (found := self._by_row(one, given, len(rows))) is None:
                return False
            if (table := self.sequences.get(one.name)) is None:
                table = self.sequences[one.name] = np.zeros((self._capacity, 7), np.int64)
            table[places, :GIVEN], lines = found
            if given is not None:
                table[places, GIVEN:LIMIT] = given
            # Without an attention mask, what looks like padding may be real tokens.
            is_sure = one.mask is not None and one.kind != "text"
            table[places, LIMIT:] = one.contents.longest if is_sure else one.ids.shape[1], lines
        return True

    def _given_lengths(self, rows: list[Row], sequences: list[TokenLines]) -> list[Numbers | None]:
        """For each sequence, GIVEN and UNPADDED of each row; `None` if the rows don't have it."""
        spec, names = self._spec, [one.name for one in sequences]
        if spec.answers is None:
            return self._measured(rows, [spec.ids if n == "input_ids" else n for n in names])
        prompt, *answers = self._measured(rows, [spec.answers.prompt or "", *spec.answers.names])
        lengths = [one + (0 if prompt is None else prompt) for one in answers if one is not None]
        # DPO's two answers share a column of the batch, and KTO's each have their own.
        lengths = [np.max(lengths, axis=0)] if lengths and len(names) == 1 else lengths
        return [*lengths, *[None] * len(names)][: len(names)]

    def _measured(self, rows: list[Row], names: Sequence[str]) -> list[Numbers | None]:
        try:
            found = _native.row_lengths(rows, self._spec.fields, self._spec.ids, names)
            for at, name in enumerate(names):
                if "." in name:
                    group, _, name = name.partition(".")
                    cells = _native.columns(rows, self._spec.fields, self._spec.ids)[group]
                    (found[at],) = self._measured(cells, [name])
        except (KeyError, ValueError):  # The rows are in another format, such as text.
            return [None] * len(names)
        return found

    def _by_row(
        self, sequence: TokenLines, given: Numbers | None, rows: int
    ) -> tuple[Numbers, int] | None:
        """TOKENS, LABELLED and LAST_LABEL of each row, and its LINES; `None` if that is unclear."""
        documents, lines = sequence.contents.documents, len(sequence.ids)
        if len(documents) == rows and self._is_in_order(documents[:, TOKENS], given):
            return documents[:, :LINE], 1
        if sequence.choices > 1 and len(documents) == lines == rows * sequence.choices:
            return self._of_alternatives(documents.reshape(rows, sequence.choices, -1))
        if self._spec.answers is not None and len(documents) == lines == 2 * rows:
            return self._of_alternatives(documents.reshape(2, rows, -1).swapaxes(0, 1))
        if rows == 1:
            return self._of_packs(documents, np.zeros(len(documents), np.int64), 1), 1
        if given is None or given[:, 1].sum() != sequence.contents.tokens:
            return None
        # No token was cut or added, so the rows' lengths say which documents are whose.
        row_ends, ends = given[:, 1].cumsum(), documents[:, TOKENS].cumsum()
        if not len(ends) or (ends[ends.searchsorted(row_ends)] != row_ends)[row_ends > 0].any():
            return None
        return self._of_packs(documents, row_ends.searchsorted(ends), rows), 1

    def _is_in_order(self, lengths: Numbers, given: Numbers | None) -> bool:
        """Whether the batch's documents are the rows, in their order.

        A user's collator may sort its rows, and a pack may make up for an empty row in the count.
        """
        if given is None or len(lengths) == 1:
            return True
        if self._is_built_in:
            return self._spec.layout != "packed" or bool(given[:, 1].all())
        return bool((lengths == np.minimum(given[:, 1], lengths.max())).all())

    def _of_alternatives(self, documents: Numbers) -> tuple[Numbers, int]:
        """Reduces each row's choices or answers, along the second axis, to the worst figures."""
        last_labels = documents[..., LAST_LABEL]
        worst = (last_labels != self._eos_id).argmax(1)
        found = [
            documents[..., TOKENS].max(1),
            documents[..., LABELLED].min(1),
            last_labels[np.arange(len(worst)), worst],
        ]
        return np.transpose(found), documents.shape[1]

    def _of_packs(self, documents: Numbers, owners: Numbers, rows: int) -> Numbers:
        self.has_packs |= len(documents) > rows
        found = np.zeros((rows, 3), np.int64)
        np.add.at(found[:, :LAST_LABEL], owners, documents[:, :LAST_LABEL])
        found[:, LAST_LABEL] = -1
        last_labels = documents[:, LAST_LABEL]
        # A pack's last label is one that is not the EOS, if any of its documents ends so.
        for chosen in (last_labels >= 0, (last_labels >= 0) & (last_labels != self._eos_id)):
            found[owners[chosen], LAST_LABEL] = last_labels[chosen]
        return found

    def _add_despite_errors(self, places: Numbers) -> None:
        """Adds a batch without the rows that fail alone, or that fail beside the other rows."""
        places = np.array([place for place in places if self._works_alone(place)], np.int64)
        while len(places):
            try:
                self._add(places)
                return
            except Exception as error:
                at = self._odd_one(places, error)
                self._note_error(places[at], error)
                places = np.delete(places, at)

    def _works_alone(self, place: int) -> bool:
        if (error := self._error_of(np.array([place]))) is not None:
            self._note_error(place, error)
        return error is None

    def _error_of(self, places: Numbers) -> Exception | None:
        try:
            self._collate(places)
        except Exception as error:
            return error
        return None

    def _odd_one(self, places: Numbers, error: Exception) -> int:
        """The row to blame for a batch's error. The error assumes that the first row is right."""
        if len(places) > 2 and self._error_of(places[1:]) is None:
            return 0
        if isinstance(error, RowError) and error.row is not None and error.row < len(places):
            return error.row
        pairs = (np.array([places[0], place]) for place in places[1:])
        return next((at for at, pair in enumerate(pairs, 1) if self._error_of(pair)), 0)

    def _note_error(self, place: int, error: Exception) -> None:
        self.is_bad[place], self.bad_count = True, self.bad_count + 1
        message = f"{type(error).__name__}: {error}"
        if isinstance(error, RowError):
            column = "" if error.column is None else f"column {error.column!r}: "
            message = column + error._problem
        self.errors[int(self.numbers[place])] = message
        if len(self.errors) > _KEPT_ERRORS:
            del self.errors[max(self.errors)]
