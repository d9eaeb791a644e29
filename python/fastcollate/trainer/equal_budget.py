"""Finds the `max_tokens` that gives an epoch as many steps as the trainer's batch size does."""

from __future__ import annotations

import copy
from bisect import bisect_left

import numpy as np
from transformers import Trainer

from fastcollate.sources.arrow import is_dataset
from fastcollate.sources.kinds import is_stream
from fastcollate.trainer.budget import Budget
from fastcollate.trainer.replacement import has_replacement, replacement

# A larger dataset is judged by a sample of so many rows.
_ROWS = 4096


def equal_budget(trainer: Trainer) -> int | None:
    """`None` if `attach` would refuse it, or the trainer has a budget already."""
    data, size = trainer.train_dataset, trainer.args.per_device_train_batch_size
    has_budget = getattr(getattr(trainer, "_fastcollate", None), "budget", None)
    if has_budget or data is None or is_stream(data) or not has_replacement(trainer.data_collator):
        return None
    collator, sampled = replacement(trainer.data_collator), copy.copy(trainer)
    count = min(len(data), max(_ROWS, 16 * size * trainer.args.world_size))
    if count < len(data):
        rows = np.sort(np.random.default_rng(0).choice(len(data), count, replace=False)).tolist()
        sampled.train_dataset = data.select(rows) if is_dataset(data) else [data[n] for n in rows]

    def steps(of: Trainer, max_tokens: int) -> float:
        try:
            return len(Budget(max_tokens, None).plan(of, collator)[1])
        except ValueError:  # A row is longer, or this trainer takes no budget.
            return float("inf")

    wanted, high = -(-count // (size * trainer.args.world_size)), 64
    while steps(sampled, high) > wanted:
        high *= 4
        if high >= 2**31:
            return None
    found = bisect_left(
        range(high), True, lo=1, key=lambda budget: steps(sampled, budget) <= wanted
    )
    # The longest row may force a budget with far fewer steps, or be missing from the sample.
    is_stored = is_dataset(data) or isinstance(data, list)
    is_refused = count < len(data) and is_stored and steps(trainer, found) == float("inf")
    return None if is_refused or steps(sampled, found) < 0.9 * wanted else found
