"""The options of the masked-LM kernel."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from fastcollate.base.arguments import count, probability
from fastcollate.base.memoize import memoized
from fastcollate.base.protocols import Tokenizer
from fastcollate.collators.shared.tokenizer_fields import mask_id_of


class Masking(NamedTuple):
    mask_id: int
    probability: float
    masked: float
    random: float
    at_least: int
    # The unit to mask: single "tokens", or words, which are found from the vocabulary's "markers"
    # (such as "##"), the column "word_ids" or the column "offset_mapping".
    words: str
    # Whether words are chosen until they fill a share of the row, as in BERT, or each
    # independently.
    has_budget: bool


class MaskingFields(Protocol):
    tokenizer: Tokenizer
    mlm_probability: float | None
    mask_replace_prob: float
    random_replace_prob: float
    min_masked: int


WORD_COLUMNS = ("word_ids", "offset_mapping")


def masking_of(collator: MaskingFields, words: str, has_budget: bool = False) -> Masking:
    """Checks the collator's current fields, and returns them as the kernel's options."""
    return _masking(
        mask_id(collator.tokenizer),
        collator.mlm_probability,
        collator.mask_replace_prob,
        collator.random_replace_prob,
        collator.min_masked,
        words,
        has_budget,
    )


@memoized
def _masking(
    mask_id: int,
    mlm_probability: float | None,
    mask_replace_prob: float,
    random_replace_prob: float,
    min_masked: int,
    words: str,
    has_budget: bool,
) -> Masking:
    share = probability("mlm_probability", mlm_probability)
    masked, random = replacement(mask_replace_prob, random_replace_prob)
    at_least = count("min_masked", min_masked, least=0)
    return Masking(mask_id, share, masked, random, at_least, words, has_budget)


def mask_id(tokenizer: Tokenizer) -> int:
    index = mask_id_of(tokenizer)
    if index is None:
        raise ValueError(
            "the tokenizer has no mask token; add one with add_special_tokens, "
            "or train causally with DataCollatorForLanguageModeling(mlm=False)"
        )
    return int(index)


def replacement(masked: float, random: float) -> tuple[float, float]:
    shares = probability("mask_replace_prob", masked), probability("random_replace_prob", random)
    if sum(shares) > 1:
        raise ValueError("mask_replace_prob and random_replace_prob add up to more than 1")
    return shares
