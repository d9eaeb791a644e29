"""Loss on an assistant's replies only."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native
from fastcollate.collation.needs import Needs
from fastcollate.collation.objective import ObjectiveCollator, trimmed, widen
from fastcollate.collation.pad_options import PadValues
from fastcollate.collation.spelling import Speller, marker_of_ids
from fastcollate.collation.traits import eos_id_of
from fastcollate.collators.flattening import DataCollatorWithFlattening

_SHOWN_CHARACTERS = 1000


@dataclass
class DataCollatorForCompletionOnlyLM(ObjectiveCollator):
    """Labels only what follows `response_template`, up to the next `instruction_template`.

    A template is text, which is found however it was tokenized, or a list of token ids.

    >>> collator = DataCollatorForCompletionOnlyLM("A:", tokenizer=tokenizer, return_tensors="np")
    >>> labels = collator([tokenizer("Q: why? A: because")]).labels
    >>> tokenizer.convert_ids_to_tokens(labels[labels != -100].tolist())
    ['because', '[SEP]']
    """

    response_template: str | Sequence[int]
    instruction_template: str | Sequence[int] | None = None
    _: KW_ONLY
    tokenizer: Any
    mlm: bool = False
    ignore_index: int = -100
    padding_free: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._markers()

    def _markers(self) -> tuple[_native.Marker, _native.Marker | None]:
        if self.mlm:
            raise ValueError("replies are trained causally; pass mlm=False")
        response, instruction = self.response_template, self.instruction_template
        return (
            self._marker("response_template", response),
            None if instruction is None else self._marker("instruction_template", instruction),
        )

    def _marker(self, name: str, template: str | Sequence[int]) -> _native.Marker:
        if not isinstance(template, str):
            return marker_of_ids(name, template)
        tokenizer = self.tokenizer
        speller = self._cached(
            "speller", tokenizer, lambda: Speller(tokenizer), Speller.is_outdated
        )
        return self._cached(name, (speller, template), lambda: speller.marker(name, template))

    def _needs(self) -> Needs:
        return replace(
            super()._needs(), layout="packed" if self.padding_free else "padded", objective="causal"
        )

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        layout = self._layout_with(self.pad_values)
        used = layout
        if self.padding_free:
            used = layout._replace(pad_id=0, adds_mask=True)
            # Bare rows get no attention mask, and flattening needs one.
            rows = _native.columns(rows, layout.fields, layout.main)
        padded = self._padded_rows(rows, used, framework, "relabelling")
        columns = padded.columns
        widen(columns, framework)
        padded = trimmed(padded, self.tokenizer, layout)
        eos_id = eos_id_of(self.tokenizer)
        for row, ids in _native.reply_labels(padded, *self._markers(), eos_id, self.ignore_index):
            self._warn_of_unmarked(row, ids)
        columns.pop("special_tokens_mask", None)
        columns.pop("offset_mapping", None)
        return self._flatten(padded, framework) if self.padding_free else columns

    def _flatten(self, padded: _native.Padded, framework: str) -> dict[str, Any]:
        options = DataCollatorWithFlattening(
            return_flash_attn_kwargs=True, separator_id=self.ignore_index
        )
        return _native.flatten(padded.columns, options, None, framework, None, None)[0]

    def _warn_of_unmarked(self, row: int, ids: list[int]) -> None:
        text = self.tokenizer.decode([index for index in ids if 0 <= index < 2**32])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        warnings.warn(
            f"row {row} has no response_template {self.response_template!r}, so it gets no loss. "
            f"It may have been truncated: {text!r}",
            stacklevel=2,
        )
