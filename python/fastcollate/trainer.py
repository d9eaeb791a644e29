"""Puts our collators into a trainer that is already built."""

from __future__ import annotations

import dataclasses
import sys
from functools import partial
from typing import Any, TypeVar

from fastcollate import trl
from fastcollate.collators.base import Collator

Trainer = TypeVar("Trainer")

_SFT = "trl.trainer.sft_trainer"
# By the exact class, since a subclass may do anything.
_REPLACEMENTS: dict[tuple[str, str], Any] = {
    (_SFT, "DataCollatorForLanguageModeling"): trl.DataCollatorForLanguageModeling,
    ("trl.trainer.dpo_trainer", "DataCollatorForPreference"): trl.DataCollatorForPreference,
    ("trl.trainer.reward_trainer", "DataCollatorForPreference"): trl.DataCollatorForReward,
}
_GUARD = "_reject_skip_prepare_without_labels"


def attach(trainer: Trainer) -> Trainer:
    """Replaces the collator of trl's SFT, DPO or reward trainer with ours, and returns the trainer.

    Ours gets the present values of the old one's fields. A collator that is ours already stays,
    and any other is a `ValueError`.

    >>> attach(SFTTrainer(model, SFTConfig(packing=True), train_dataset=rows))  # doctest: +SKIP
    """
    _attach(trainer)
    return trainer


def _attach(trainer: Any) -> None:
    if not hasattr(trainer, "data_collator"):
        raise ValueError(f"attach takes a built trainer, not a {type(trainer).__name__}")
    collator = _replacement(trainer.data_collator)
    if isinstance(collator, trl.DataCollatorForLanguageModeling) and hasattr(trainer, _GUARD):
        # trl has not checked the datasets if it was given our collator from the start.
        evaluated = trainer.eval_dataset
        datasets = dict(evaluated) if isinstance(evaluated, dict) else {"eval": evaluated}
        datasets["train"] = trainer.train_dataset
        _guard(trainer, {k: rows for k, rows in datasets.items() if rows is not None}, collator)
        setattr(trainer, _GUARD, partial(_guard, trainer))
    trainer.data_collator = collator


def _replacement(theirs: Any) -> Any:
    if isinstance(theirs, Collator):
        return theirs
    kind = type(theirs)
    ours = _REPLACEMENTS.get((kind.__module__, kind.__qualname__))
    if ours is None:
        raise ValueError(
            f"attach has no replacement for {kind.__module__}.{kind.__qualname__}, only for the "
            "text collators of trl's SFT, DPO and reward trainers; set trainer.data_collator "
            "to a fastcollate collator yourself"
        )
    fields, known = _field_names(theirs), _field_names(ours)
    if fields != known:
        raise ValueError(
            f"this version of trl's {kind.__name__} has the fields {fields}, but ours has {known}, "
            "so the batches might differ; use trl 1.20, or keep trl's collator"
        )
    return ours(**{name: getattr(theirs, name) for name in fields})


def _field_names(collator: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(collator)]


def _guard(trainer: Any, datasets: dict[str, Any], collator: Any) -> None:
    """trl refuses mask columns without labels, but only if the collator is of its own class.

    Ours can't do so itself, since the trainer drops those columns first.
    """
    if isinstance(collator, trl.DataCollatorForLanguageModeling):
        collator = sys.modules[_SFT].DataCollatorForLanguageModeling(collator.pad_token_id)
    getattr(type(trainer), _GUARD)(trainer, datasets, collator)
