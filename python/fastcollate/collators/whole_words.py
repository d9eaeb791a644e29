"""BERT's whole-word masking, with the interface that transformers 4.57 had."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import cast

from fastcollate import _native, frameworks
from fastcollate.base.protocols import Column, Columns, Framework, Rows, TextTokenizer, Tokenizer
from fastcollate.collators.language_modeling import DataCollatorForLanguageModeling
from fastcollate.collators.shared import joining, vocabulary
from fastcollate.collators.shared.masking import WORD_COLUMNS, masking_of
from fastcollate.collators.shared.objective import RandomCollator, widen
from fastcollate.collators.shared.packed import Packed, checked
from fastcollate.collators.shared.pad_options import Task
from fastcollate.collators.shared.padder import place
from fastcollate.collators.shared.spec import CollatorSpec

_BY_MARKERS = Task(has_objective=True, only=("chinese_ref",), widens_ids=True)
_BY_COLUMN = _BY_MARKERS._replace(only=("chinese_ref", *WORD_COLUMNS))


@dataclass
class DataCollatorForWholeWordMask(RandomCollator):
    """Masks words in random order while they fit `mlm_probability` of the row's length.

    A row's `chinese_ref` lists the positions that continue a word. The batch has `input_ids` and
    `labels` only. If the vocabulary marks no words, the rows need `word_ids` or `offset_mapping`.

    >>> collator = DataCollatorForWholeWordMask(tokenizer, return_tensors="np", seed=0)
    >>> int((collator([tokenizer("one two three four five")]).labels != -100).sum())
    1
    """

    tokenizer: Tokenizer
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
    remove_padding: bool = False
    layout: Packed | None = None

    def __post_init__(self) -> None:
        self.mlm = self.whole_word_mask = True
        masking_of(self, "markers")

    def _packed_layout(self) -> Packed | None:
        return None if self.layout is None else checked(self.layout)

    def _task(self) -> Task:
        tokenizer = cast(TextTokenizer, self.tokenizer)
        marks = self._cached("marks", tokenizer, lambda: vocabulary.marks_words(tokenizer))
        return _BY_MARKERS if marks else _BY_COLUMN

    def _collator_spec(self) -> CollatorSpec:
        return replace(
            super()._collator_spec(), reads=tuple(self._task().only or ()), objective="masked"
        )

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        placed = place(self.tokenizer, rows, self._pad_options(), framework, self, self._task())
        advice = "DataCollatorForLanguageModeling(whole_word_mask=True) returns one"
        self._warn_of_no_mask(placed, advice)
        columns = placed.columns
        widen(columns, framework)
        hook = self._overridden_hook(framework, DataCollatorForWholeWordMask, has_words=True)
        words = next((name for name in WORD_COLUMNS if name in columns), "markers")
        masking = masking_of(self, words, has_budget=True)
        if hook is not None:
            # An override gets the ids unmasked, with a mask of the positions that we chose.
            masking = masking._replace(masked=0, random=0)
        known = self._vocabulary(with_words=words == "markers")
        self._with_rng(framework, lambda draws: _native.mask_tokens(placed, masking, known, draws))
        ids, labels = columns["input_ids"], columns["labels"]
        if hook is not None:
            wrap = frameworks.wrapper(framework)
            ids, labels = hook(wrap(ids), wrap((labels != -100).astype(ids.dtype)))
        columns.clear()
        columns.update(input_ids=ids, labels=labels)
        if self.layout is not None:
            joining.add_boundaries(placed, self.layout, framework)
        return columns

    def torch_mask_tokens(self, inputs: Column, mask_labels: Column) -> tuple[Column, Column]:
        """Makes targets of the ids where `mask_labels` is 1. May be overridden."""
        return self._masker_of_all().torch_mask_tokens(inputs, mask_labels == 0)

    def numpy_mask_tokens(self, inputs: Column, mask_labels: Column) -> tuple[Column, Column]:
        """`torch_mask_tokens` for NumPy."""
        return self._masker_of_all().numpy_mask_tokens(inputs, mask_labels == 0)

    def _masker_of_all(self) -> DataCollatorForLanguageModeling:
        shares = self.mask_replace_prob, self.random_replace_prob
        masker = DataCollatorForLanguageModeling(
            self.tokenizer, True, False, 1, *shares, per_example=self.per_example
        )
        masker._stream = self._stream
        return masker
