"""How many documents each row holds."""

from __future__ import annotations

import numpy as np

from fastcollate import _native
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import PadOptions, Task
from fastcollate.errors import RowError, relocate
from fastcollate.progress import Progress
from fastcollate.sources.fields import fields_of
from fastcollate.sources.source import Numbers, Source

_ONLY_IDS = Task(has_objective=True, only=())
_TOKENS_AT_ONCE = 2**20
# Most datasets have an attention mask, and few number their documents in it. So one with more
# tokens than this is read through only if a sample of its rows does.
_TOKENS_ALWAYS_READ, _SAMPLED_ROWS = 2**26, 1024


def count_documents(source: Source, lengths: Numbers, needs: Needs) -> Numbers | int:
    """The documents that a collator finds in rows of these `lengths`; 1 if no row is a pack."""
    first = fields_of(source.take(np.zeros(1, np.int64))[0], needs.fields) or {}
    if not first.keys() & {"seq_lengths", "position_ids"}:
        if "attention_mask" not in first:
            return 1
        if lengths.sum() > _TOKENS_ALWAYS_READ:
            sample = np.unique(np.linspace(0, len(source) - 1, _SAMPLED_ROWS, dtype=np.int64))
            if _counted(source, sample, lengths[sample], needs).max() == 1:
                return 1
    return _counted(source, np.arange(len(source)), lengths, needs)


def _counted(source: Source, numbers: Numbers, lengths: Numbers, needs: Needs) -> Numbers:
    """Joins the rows as a collator does, so that the two can't disagree."""
    options = PadOptions(needs.ids, 0, fields=needs.fields, joining=(None, False, False, 0))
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
