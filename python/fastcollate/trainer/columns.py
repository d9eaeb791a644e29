"""The columns that a collator reads, and that a trainer drops since the model doesn't take them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastcollate import trl
from fastcollate.collation.causal import PROMPT_MASKS, prompt_notice
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.collators.language_modeling import DataCollatorForLanguageModeling
from fastcollate.collators.whole_words import DataCollatorForWholeWordMask


def _read_by(collator: Any) -> list[str]:
    names = [name] if (name := getattr(collator, "loss_mask", None)) else []
    if isinstance(collator, DataCollatorWithFlattening | trl.DataCollatorForLanguageModeling):
        names.append("seq_lengths")
    if isinstance(collator, DataCollatorForWholeWordMask):
        names.append("chinese_ref")
    if isinstance(collator, DataCollatorForLanguageModeling) and collator.mlm:
        names.append("special_tokens_mask")
        if collator.whole_word_mask:
            names += ["word_ids", "offset_mapping"]
    return names


@contextmanager
def keeping(trainer: Any, collator: Any) -> Iterator[list[str]]:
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


def warn_of_unread(trainer: Any, collator: Any) -> None:
    """A collator objects to these columns itself, but under a trainer it never sees them."""
    if not trainer.args.remove_unused_columns:
        return
    data = trainer.train_dataset
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        names = list(data[0])
    else:
        names = getattr(data, "column_names", None) or []
    if "seq_lengths" in names and "seq_lengths" not in _read_by(collator):
        warnings.warn(
            "the rows are packs, but this collator does not read 'seq_lengths', so their documents "
            "will see each other. Use DataCollatorWithFlattening, or remove the column",
            stacklevel=4,
        )
    if isinstance(collator, DataCollatorWithFlattening):
        trains_on_all = "labels" not in names
    elif isinstance(collator, DataCollatorForLanguageModeling) and not collator.mlm:
        trains_on_all = not (collator.keep_labels and "labels" in names)
    else:
        return
    for name in PROMPT_MASKS:
        if name in names and trains_on_all and collator.loss_mask is None:
            warnings.warn(prompt_notice(name), stacklevel=4)
