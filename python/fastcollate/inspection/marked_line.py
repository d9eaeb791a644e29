"""Cuts one line of a batch into spans of text, each of which a view marks in one way."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastcollate.base.known_columns import IGNORE
from fastcollate.base.module_names import pickled_from_package
from fastcollate.base.protocols import Array
from fastcollate.inspection.detokenizer import Decoder
from fastcollate.inspection.sequences import END, LINE, START, LabelKind, TokenLines, as_array

# A run of at least this many equal tokens is folded: shown as one, with its count.
_LEAST_FOLDED = 5


@pickled_from_package
class Mark(IntEnum):
    PLAIN = 0
    LABELLED = 1
    # The label is not the token: it is the token under a mask, or a class.
    TARGET = 2
    PADDING = 3
    LABELLED_PADDING = 4
    # These two mark our annotations, and not the user's text.
    NOTE = 5
    DOCUMENT = 6


@pickled_from_package
class Span(NamedTuple):
    mark: Mark
    text: str
    target: str = ""
    # How often the token `text` is repeated, or 0 if the span is not folded.
    repeats: int = 0


class MarkedLine:
    """One line's tokens, each with its mark."""

    def __init__(self, sequence: TokenLines, line: int, kind: LabelKind | None) -> None:
        self.ids, self._kind, self.is_shortened = sequence.ids[line], kind, False
        self.documents = sequence.contents.documents[sequence.contents.documents[:, LINE] == line]
        edges = np.zeros(len(self.ids) + 1, np.int8)
        edges[self.documents[:, START]] += 1
        edges[self.documents[:, END]] -= 1
        is_token = edges[:-1].cumsum(dtype=np.int8) > 0
        if sequence.mask is not None:
            is_token &= sequence.mask[line] != 0
        labels = (
            np.full_like(self.ids, IGNORE) if sequence.labels is None else sequence.labels[line]
        )
        self._labels = np.append(IGNORE, labels)[:-1] if kind == "shifted" else labels
        has_label = self._labels >= 0
        is_target = has_label & (kind in ("masked", "classes") or self._labels != self.ids)
        marks = has_label.astype(np.int8)
        self.marks = np.where(is_token, marks + is_target, marks + np.int8(Mark.PADDING))
        self._types = np.zeros(len(self.ids), bool)
        if np.size(sequence.token_types) == sequence.ids.size and sequence.token_types is not None:
            self._types = (
                as_array(sequence.token_types).reshape(sequence.ids.shape)[line] * is_token
            )

    def spans(self, decoder: Decoder, most_tokens: int) -> Iterator[Span]:
        """Yields the line's spans, without its middle if it has more than `most_tokens` tokens.

        A folded run counts as one token.
        """
        count = len(self.ids)
        if count == 0:
            return
        # Each of these has a value for each token, and one for the line's end.
        begins_document = np.zeros(count + 1, bool)
        begins_document[self.documents[:, START]] = len(self.documents) > 1
        is_cut = _changes(self.marks) | _changes(self._types) | begins_document
        runs = np.flatnonzero(is_cut | _changes(self.ids) | _changes(self._labels))
        lengths = np.diff(runs)
        is_padding = self.marks[runs[:-1]] >= Mark.PADDING
        is_folded = lengths >= np.where(is_padding, 2, _LEAST_FOLDED)
        folded = np.repeat(is_folded, lengths)
        is_cut[runs[:-1][is_folded]] = is_cut[runs[1:][is_folded]] = True
        is_cut[:-1] |= (self.marks == Mark.TARGET) & ~folded
        shown = np.flatnonzero(is_cut[:-1] | ~folded)
        if len(shown) <= most_tokens:
            yield from self._between(0, count, is_cut, folded, decoder)
            return
        head, tail = shown[(most_tokens + 1) // 2], np.append(shown, count)[-1 - most_tokens // 2]
        last_cut = int(np.flatnonzero(is_cut[: head + 1])[-1])
        head = last_cut + decoder.whole_end(self._spelled(last_cut, head), head - last_cut, -1)
        tail += decoder.whole_start(self._spelled(tail, tail + 16))
        yield from self._between(0, head, is_cut, folded, decoder)
        self.is_shortened = True
        yield Span(Mark.NOTE, f"{tail - head:,} tokens not shown")
        yield from self._between(tail, count, is_cut, folded, decoder)

    def _spelled(self, start: int, end: int) -> list[int]:
        """The ids of the text, with masked tokens put back."""
        ids, labels = self.ids[start:end], self._labels[start:end]
        spelled: list[int] = (
            np.where(labels >= 0, labels, ids) if self._kind == "masked" else ids
        ).tolist()
        return spelled

    def _between(
        self, start: int, end: int, is_cut: Array, folded: Array, decoder: Decoder
    ) -> Iterator[Span]:
        cuts = sorted({start, *(start + np.flatnonzero(is_cut[start:end])).tolist(), end})
        at, before = start, list[int]()
        for cut, following in pairwise(cuts):
            if (notes := list(self._notes_at(cut))) and cut >= at:
                before = []
            yield from notes
            if following <= at:
                continue
            mark = Mark(self.marks[cut])
            if folded[cut]:
                yield self._folded(mark, cut, following - max(at, cut), decoder)
                at, before = following, self._spelled(cut, cut + 1)
                continue
            # A character belongs to the span that has a label for any of its bytes.
            ids = self._spelled(at, min(following + 8, end))
            is_before_label = mark == Mark.PLAIN and following < end and not folded[following]
            ids = ids[: decoder.whole_end(ids, following - at, -1 if is_before_label else 1)]
            if ids:
                yield from self._text(mark, at, ids, before, decoder)
                at, before = at + len(ids), ids

    def _notes_at(self, at: int) -> Iterator[Span]:
        number = int(self.documents[:, START].searchsorted(at))
        if 1 < len(self.documents) > number and self.documents[number, START] == at:
            yield Span(Mark.DOCUMENT, f"document {number}")
        elif at and self.marks[at] < Mark.PADDING and self._types[at] != self._types[at - 1]:
            yield Span(Mark.NOTE, f"token type {int(self._types[at])}")

    def _folded(self, mark: Mark, at: int, repeats: int, decoder: Decoder) -> Span:
        index, label = int(self.ids[at]), int(self._labels[at])
        target = ""
        if mark == Mark.TARGET:
            target = str(label) if self._kind == "classes" else decoder.name(label)
        is_blank = self._kind == "text" and index < 0
        return Span(mark, str(index) if is_blank else decoder.name(index), target, repeats)

    def _text(
        self, mark: Mark, at: int, ids: list[int], before: list[int], decoder: Decoder
    ) -> Iterator[Span]:
        if mark >= Mark.PADDING and len(ids) == 1:
            yield self._folded(mark, at, 1, decoder)
            return
        text = decoder.text(ids, before)
        if mark != Mark.TARGET:
            yield Span(mark, text)
            return
        given, labels = (one[at : at + len(ids)].tolist() for one in (self.ids, self._labels))
        if self._kind == "classes":
            target = " ".join(str(label) for label in labels if label >= 0)
        elif self._kind == "masked":
            target = text
            # Of a character that is only partly masked, the other bytes are left out.
            pairs = zip(given, ids, strict=True)
            shown = "".join(
                decoder.name(one) if one != original else "…" for one, original in pairs
            )
            text = text if given == ids else shown
        else:
            target = "".join(decoder.name(label) for label in labels if label >= 0)
        # The space before a word reads better outside its brackets.
        word = text if self._kind == "classes" else target
        if word.startswith(" ") and word.strip():
            yield Span(Mark.PLAIN, " ")
            text, target = text.removeprefix(" ") or text, target.removeprefix(" ")
        yield Span(mark, text, target)


def _changes(values: Array) -> Array:
    """Whether each value differs from the one before. Both ends count as changes."""
    return np.concatenate([[True], values[1:] != values[:-1], [True]])
