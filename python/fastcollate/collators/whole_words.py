"""BERT's whole-word masking, with the interface that transformers 4.57 had."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native, frameworks
from fastcollate.collation.masking import masking_of
from fastcollate.collation.needs import Needs
from fastcollate.collation.objective import RandomCollator, widen
from fastcollate.collators.language_modeling import DataCollatorForLanguageModeling


@dataclass
class DataCollatorForWholeWordMask(RandomCollator):
    """Masks words in random order while they fit `mlm_probability` of the row's length.

    A row's `chinese_ref` lists the positions that continue a word. The batch has `input_ids` and
    `labels` only.

    >>> collator = DataCollatorForWholeWordMask(tokenizer, return_tensors="np", seed=0)
    >>> int((collator([tokenizer("one two three four five")]).labels != -100).sum())
    1
    """

    tokenizer: Any
    mlm: bool = True
    whole_word_mask: bool = False
    mlm_probability: float | None = 0.15
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    pad_to_multiple_of: int | None = None
    tf_experimental_compile: bool = False
    return_tensors: str = "pt"
    seed: int | None = None
    _: KW_ONLY
    per_example: bool = False
    min_masked: int = 0
    pad_to_buckets: Sequence[int] | None = None
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.mlm = self.whole_word_mask = True
        masking_of(self, "budget")
        self._vocabulary(with_words=True)

    def _needs(self) -> Needs:
        return replace(super()._needs(), reads=("chinese_ref",), objective="masked")

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        layout = self._layout_with({"chinese_ref": -1})
        padded = self._padded_rows(rows, layout, framework, "ids_only", is_long=True)
        if padded.has_padding:
            self._warn_once(
                "attention_mask",
                "DataCollatorForWholeWordMask returns no attention_mask, so the model attends to "
                "the padding. DataCollatorForLanguageModeling(whole_word_mask=True) returns one",
            )
        columns = padded.columns
        widen(columns, framework)
        hook = self._overridden_hook(framework, DataCollatorForWholeWordMask)
        masking = masking_of(self, "budget")
        if hook is not None:
            # An override gets the ids as they were, and is told which of them we chose.
            masking = masking._replace(masked=0, random=0)
        known = self._vocabulary(with_words=True)
        self._with_draws(
            framework, lambda draws: _native.mask_tokens(padded, masking, known, draws)
        )
        ids, labels = columns["input_ids"], columns["labels"]
        if hook is not None:
            wrap = frameworks.wrapper(framework)
            ids, labels = hook(wrap(ids), wrap((labels != -100).astype(ids.dtype)))
        return {"input_ids": ids, "labels": labels}

    def torch_mask_tokens(self, inputs: Any, mask_labels: Any) -> tuple[Any, Any]:
        """Makes targets of the ids where `mask_labels` is 1. May be overridden."""
        return self._masker_of_all().torch_mask_tokens(inputs, mask_labels == 0)

    def numpy_mask_tokens(self, inputs: Any, mask_labels: Any) -> tuple[Any, Any]:
        """`torch_mask_tokens` for NumPy."""
        return self._masker_of_all().numpy_mask_tokens(inputs, mask_labels == 0)

    def _masker_of_all(self) -> DataCollatorForLanguageModeling:
        shares = self.mask_replace_prob, self.random_replace_prob
        masker = DataCollatorForLanguageModeling(
            self.tokenizer, True, False, 1, *shares, per_example=self.per_example
        )
        masker._stream = self._stream
        return masker
