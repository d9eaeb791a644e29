"""The columns that a collator reads, and that a trainer drops since the model doesn't take them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fastcollate.collation.foreign import needs_of
from fastcollate.collation.notices import PROMPT_MASKS, prompt_notice
from fastcollate.errors import warn
from fastcollate.protocols import CollateFn

if TYPE_CHECKING:
    from transformers import Trainer


def _read_by(collator: CollateFn) -> list[str]:
    needs = needs_of(collator)
    return list(dict.fromkeys([*needs.reads, *["seq_lengths"] * needs.reads_packs]))


@contextmanager
def keeping(trainer: Trainer, collator: CollateFn) -> Iterator[list[str]]:
    """Meanwhile the trainer keeps the collator's columns too. Gives those not for the model."""
    if not trainer.args.remove_unused_columns:
        yield []
        return
    trainer._set_signature_columns_if_needed()
    taken = trainer._signature_columns
    added = [name for name in _read_by(collator) if name not in taken]
    trainer._signature_columns = [*taken, *added]
    try:
        yield added
    finally:
        trainer._signature_columns = taken


def warn_of_unread(trainer: Trainer, collator: CollateFn) -> None:
    """A collator objects to these columns itself, but under a trainer it never sees them."""
    if not trainer.args.remove_unused_columns:
        return
    data = trainer.train_dataset
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        names = list(data[0])
    else:
        names = getattr(data, "column_names", None) or []
    unread = set(names) - set(_read_by(collator))
    if "seq_lengths" in unread:
        warn(
            "the rows are packs, but this collator does not read 'seq_lengths', so their documents "
            "will see each other. Use a collator for language modelling or token classification, "
            "or train on the rows as they were before packing"
        )
    rule = needs_of(collator).trains_on_prompt
    if rule == "always" or (rule == "unless labelled" and "labels" not in names):
        for name in sorted(unread.intersection(PROMPT_MASKS)):
            warn(prompt_notice(name))
