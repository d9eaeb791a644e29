"""The figures that `profile` reports about a trainer's data, counted as `describe` counts them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from transformers import Trainer

from fastcollate import _native
from fastcollate.base import private_api
from fastcollate.base.protocols import Columns
from fastcollate.collators.inputs.arrow_tables import is_dataset
from fastcollate.inspection.describe import describe
from fastcollate.inspection.description import Description
from fastcollate.inspection.sequences import Totals, sequences_of
from fastcollate.trainer.collating import keeping
from fastcollate.trainer.known_trainers import is_sentence_transformers
from fastcollate.trainer.profiling.measured_step import stand_in

_DESCRIBED_ROWS = 512


def totals_of(batch: Columns, has_decoder: bool = False) -> Totals:
    return Totals().plus(sequences_of(batch, _native.SpecialIds(), has_decoder))


def typical_batch(batches: Sequence[Columns], has_decoder: bool) -> tuple[Columns, Totals]:
    """The batch whose share of padding is nearest to that of all, and the totals of all."""
    each = [totals_of(batch, has_decoder) for batch in batches]
    total = Totals(*np.sum(each, axis=0).tolist())
    return batches[int(np.argmin([abs(one.padding - total.padding) for one in each]))], total


def described_sample(trainer: Trainer) -> Description | None:
    """Runs `describe` on a sample of the rows, with the columns that the trainer keeps."""
    double, data, collator = stand_in(trainer), trainer.train_dataset, trainer.data_collator
    if is_sentence_transformers(trainer):  # Its rows are texts, which only its collator tokenizes.
        return None
    with keeping(double, collator) if hasattr(trainer, "_fastcollate") else nullcontext():
        if is_dataset(data):
            data, collate = private_api.REMOVE_UNUSED_COLUMNS.of(double)(data), collator
        else:
            collate = private_api.COLLATOR_WITH_REMOVED_COLUMNS.of(double)(collator)
        if collate is not collator:
            collate.__wrapped__ = collator
    size, tokenizer = trainer.args.per_device_train_batch_size, trainer.processing_class
    return describe(data, collate, size, tokenizer=tokenizer, max_rows=_DESCRIBED_ROWS)
