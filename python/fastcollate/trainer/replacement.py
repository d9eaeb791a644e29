"""Our collator for each of the stock ones of transformers and trl."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastcollate import trl
from fastcollate.base import private_api
from fastcollate.base.protocols import CollateFn
from fastcollate.collators.default import DefaultDataCollator, default_data_collator
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.collators.language_modeling import DataCollatorForLanguageModeling
from fastcollate.collators.multiple_choice import DataCollatorForMultipleChoice
from fastcollate.collators.padding import DataCollatorWithPadding
from fastcollate.collators.permutation import DataCollatorForPermutationLanguageModeling
from fastcollate.collators.seq2seq import DataCollatorForSeq2Seq
from fastcollate.collators.shared.collator import Collator
from fastcollate.collators.token_classification import DataCollatorForTokenClassification
from fastcollate.collators.whole_words import DataCollatorForWholeWordMask
from fastcollate.trainer.known_trainers import stock_class

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import Trainer

_SFT, _STOCK = "trl.trainer.sft_trainer", "transformers.data.data_collator"
_NAMESAKES = (
    DataCollatorForLanguageModeling,
    DataCollatorForMultipleChoice,
    DataCollatorForPermutationLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorForWholeWordMask,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    DefaultDataCollator,
)
# Looked up by the exact class, since a subclass may do anything.
_REPLACEMENTS: dict[tuple[str, str], Callable[..., Collator]] = {
    (_SFT, "DataCollatorForLanguageModeling"): trl.DataCollatorForLanguageModeling,
    ("trl.trainer.dpo_trainer", "DataCollatorForPreference"): trl.DataCollatorForPreference,
    ("trl.trainer.reward_trainer", "DataCollatorForPreference"): trl.DataCollatorForReward,
    (
        "trl.trainer.kto_trainer",
        "DataCollatorForUnpairedPreference",
    ): trl.DataCollatorForUnpairedPreference,
    **{(_STOCK, ours.__name__): ours for ours in _NAMESAKES},
}
# Attributes of transformers' collators that say nothing about a torch batch.
_NOT_SETTINGS = ("generator", "tf_experimental_compile")


def replacement(theirs: CollateFn) -> CollateFn:
    if isinstance(theirs, Collator) or theirs is default_data_collator:
        return theirs
    kind = theirs if hasattr(theirs, "__qualname__") else type(theirs)
    name = (kind.__module__, kind.__qualname__)
    if name == (_STOCK, "default_data_collator"):
        return default_data_collator
    ours = None if isinstance(theirs, type) else _REPLACEMENTS.get(name)
    if ours is None:
        raise ValueError(
            f"attach has no replacement for {'.'.join(name)}, only for the stock text collators of "
            "transformers and trl; set trainer.data_collator to a fastcollate collator, or to a "
            "subclass of one"
        )
    known = _field_names(ours)
    if kind.__module__ == _STOCK:
        # transformers' flattening collator has settings that are not dataclass fields.
        fields = [key for key in vars(theirs) if key[0] != "_" and key not in _NOT_SETTINGS]
        is_known = set(fields) <= set(known)
    else:
        fields = _field_names(theirs)
        is_known = fields == known
    if not is_known:
        raise ValueError(
            f"this {kind.__name__} has the fields {fields}, but ours has {known}, so the batches "
            "might differ; set trainer.data_collator to a fastcollate collator yourself"
        )
    return ours(**{key: getattr(theirs, key) for key in fields})


def has_replacement(theirs: CollateFn) -> bool:
    try:
        replacement(theirs)
    except ValueError:
        return False
    return True


def _field_names(collator: CollateFn) -> list[str]:
    return [field.name for field in dataclasses.fields(collator)]  # type: ignore[arg-type]


def guard_labels(trainer: Trainer, collator: CollateFn) -> None:
    """Runs trl's check for missing labels, which trl skips if it was built with our collator."""
    kind = stock_class(trainer)
    if isinstance(collator, trl.DataCollatorForLanguageModeling) and private_api.REQUIRE_LABELS.of(
        kind, None
    ):
        evaluated = trainer.eval_dataset
        datasets = dict(evaluated) if isinstance(evaluated, dict) else {"eval": evaluated}
        datasets["train"] = trainer.train_dataset
        given = {name: rows for name, rows in datasets.items() if rows is not None}
        check_labels(private_api.REQUIRE_LABELS.of(trainer), given, collator)


def check_labels(
    guard: Callable[..., None], datasets: dict[str, Dataset], collator: CollateFn
) -> None:
    """Calls trl's `guard` against mask columns without labels, with trl's collator for ours.

    The guard acts only on trl's collator class. Ours can't make the check itself, since the trainer
    drops those columns first.
    """
    if isinstance(collator, trl.DataCollatorForLanguageModeling):
        collator = sys.modules[_SFT].DataCollatorForLanguageModeling(collator.pad_token_id)
    guard(datasets, collator)
