"""Turns what the extension noticed about a batch into warnings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fastcollate import _native
from fastcollate.base import errors, known_columns
from fastcollate.base.protocols import Tokenizer
from fastcollate.collators.shared.pad_options import PadOptions
from fastcollate.collators.shared.tokenizer_fields import has_other_role

PROMPT_MASKS = known_columns.names("LossMask")
REMOVE_PADDING = "Pass remove_padding=True, or tokenize without padding"
TOKENIZE_AGAIN = "Tokenize without padding"
MASK_THE_PADDING = "Give the rows their attention_mask, or tokenize without padding"


# Inside `warning_afresh`, each reporter's temporary record of warnings, keyed by its `id()`.
_memories: ContextVar[dict[int, dict[str, Any]] | None] = ContextVar("memories", default=None)


@contextmanager
def warning_afresh() -> Iterator[None]:
    """Makes collators warn as if they were new. On exit, they forget the warnings given inside."""
    token = _memories.set({})
    try:
        yield
    finally:
        _memories.reset(token)


def prompt_notice(name: str) -> str:
    return (
        f"column {name!r} does not affect the labels, so the loss covers the prompt too. "
        f"Pass loss_mask={name!r} to train only where it is 1, or remove the column"
    )


class Reporter:
    """Remembers what earlier batches showed. It has no `__init__`, and pickles as plain values."""

    # The prefixes of the groups whose labels have proved to be one for each token.
    _token_labels: frozenset[str] = frozenset()

    def _memory(self) -> dict[str, Any]:
        memories = _memories.get()
        return vars(self) if memories is None else memories.setdefault(id(self), {})

    def _has_warned(self, topic: str) -> bool:
        return topic in self._memory().get("_warned", ())

    def _warn_once(self, topic: str, message: str) -> None:
        warned = self._memory().setdefault("_warned", set())
        if topic not in warned:
            errors.warn(message)
            # Not reached if warnings are errors, so that a failed call changes nothing.
            warned.add(topic)

    def _report_columns(self, notes: _native.Notes, options: PadOptions) -> None:
        for column in notes.ambiguous:
            name, ids = options.prefix + column, options.prefix + options.ids
            usual = known_columns.IGNORE if known_columns.are_labels(column) else 0
            pad = known_columns.PAD_VALUES.get(column, usual)
            self._warn_once(
                f"column {name}",
                f"column {name!r} is as long as {ids} in every row, and was stacked while {ids} "
                f"was padded or cut. Pass pad_values={{{name!r}: {pad}}} if it has a value for "
                f"each token, or pad_values={{{name!r}: None}} if not",
            )
        for name in (options.prefix + column for column in notes.padded_with_zero):
            advice = (
                f"Pass pad_values={{{name!r}: -100}} if a loss reads it, or else {{{name!r}: 0}}"
            )
            self._warn_of_zeros(name, advice)
        self._report_boundaries(notes)
        self._report_unlabelled(notes.unlabelled_rows)
        if notes.has_token_labels:
            vars(self)["_token_labels"] = self._token_labels | {options.prefix}

    def _warn_of_zeros(self, name: str, advice: str) -> None:
        self._warn_once(
            f"zeros {name}",
            f"column {name!r} was padded with 0, which a loss would take for a class. {advice}",
        )

    def _report_boundaries(self, notes: _native.Notes) -> None:
        if (name := notes.unread_boundaries) is not None:
            self._warn_once(
                "boundaries",
                f"column {name!r} marks several documents in a row, but is not read, so the row is "
                "taken for one document. Give the documents' lengths in a column 'seq_lengths'",
            )

    def _report_unlabelled(self, rows: int) -> None:
        """Warns at the first such row, and again when their count passes 10, 100 and so on."""
        if rows == 0:
            return
        before = self._memory().get("_unlabelled_rows", 0)
        total = before + rows
        if before == 0 or len(str(total)) > len(str(before)):
            errors.warn(
                f"truncation has left {total} {'row' if total == 1 else 'rows'} so far with "
                "nothing to learn from; raise max_length, or filter such rows out"
            )
        self._memory()["_unlabelled_rows"] = total

    def _report_padding(
        self,
        notes: _native.Notes,
        advice: str,
        tokenizer: Tokenizer | None = None,
        has_mask: bool = True,
    ) -> None:
        """Warns if the rows came padded, and that padding has labels or is attended to.

        Without a `tokenizer`, a single pad id at the edge of a row is taken for a real token.

        `has_mask` says whether the batch could have hidden the padding from the model.
        """

        def is_padding(is_sure: bool) -> bool:
            return is_sure or (tokenizer is not None and not has_other_role(tokenizer))

        if (found := notes.learnt) is not None and is_padding(found[1]):
            self._warn_of_learnt_padding(found[0], advice)
        elif has_mask and (found := notes.attended) is not None and is_padding(found[1]):
            self._warn_once(
                "attended padding",
                f"row {found[0]} looks padded already: it begins or ends with the pad token, and "
                f"no attention_mask hides that, so the model takes it for text. {advice}",
            )

    def _warn_of_learnt_padding(self, row: int, advice: str) -> None:
        self._warn_once(
            "learnt padding",
            f"row {row} is padded already, and its padding has labels, so the model would learn "
            f"to predict it. {advice}",
        )

    def _report_dropped(self, names: list[str], advice: str) -> None:
        for name in names:
            if name not in PROMPT_MASKS and not self._has_warned(f"dropped {name}"):
                self._warn_once(
                    f"dropped {name}",
                    f"column {name!r} is left out of the batch, which changes the output of a "
                    f"model that takes it. {advice.replace('NAME', repr(name))}",
                )
