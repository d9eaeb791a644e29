"""The options of the masked-LM kernel."""

from __future__ import annotations

from typing import Any, NamedTuple


class Masking(NamedTuple):
    mask_id: int
    probability: float
    masked: float
    random: float
    at_least: int
    # "tokens", "markers" (the vocabulary's), "budget" (BERT's), "word_ids" or "offset_mapping".
    words: str


def mask_id(tokenizer: Any) -> int:
    index = getattr(tokenizer, "mask_token_id", None)
    if index is None:
        raise ValueError(
            "the tokenizer has no mask token; add one with add_special_tokens, "
            "or train causally with DataCollatorForLanguageModeling(mlm=False)"
        )
    return int(index)


def probability(option: str, value: Any) -> float:
    if value is None or isinstance(value, str) or not 0 <= value <= 1:
        raise ValueError(f"{option} must be between 0 and 1, not {value!r}")
    return float(value)


def replacement(masked: Any, random: Any) -> tuple[float, float]:
    shares = probability("mask_replace_prob", masked), probability("random_replace_prob", random)
    if sum(shares) > 1:
        raise ValueError("mask_replace_prob and random_replace_prob add up to more than 1")
    return shares
