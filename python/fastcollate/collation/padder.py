"""Pads rows for a tokenizer: in Rust, unless the tokenizer has its own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastcollate import _native
from fastcollate.collation import own_pad
from fastcollate.collation.base import Collator
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import PadOptions, PadValues, Task, Warn, pad_options_of


def pad_rows(
    tokenizer: Any,
    rows: Any,
    layout: PadOptions,
    framework: str,
    warn: Warn,
    task: Task = "any",
    label_pad: int | None = None,
    is_long: bool = False,
) -> _native.Padded:
    if own_pad.is_overridden(tokenizer) and own_pad.is_called_for(rows, task):
        padded = own_pad.pad_rows(tokenizer, rows, layout, framework, task, label_pad)
    else:
        padded = _native.pad_columns(rows, layout, framework, task, label_pad, is_long)
    warn_of_ambiguous(padded, layout, warn)
    return padded


def warn_of_ambiguous(padded: _native.Padded, layout: PadOptions, warn: Warn) -> None:
    for name in padded.ambiguous:
        warn(
            f"column {name}",
            f"column {name!r} is as long as {layout.main} in every row, and was stacked while "
            f"{layout.main} was padded. Pass pad_values={{{name!r}: 0}} if it has a value for "
            f"each token, or pad_values={{{name!r}: None}} if not",
        )


class PaddingCollator(Collator):
    """A collator with transformers' padding fields and ours.

    Each dataclass declares them itself, so that they come in transformers' order.
    """

    tokenizer: Any
    padding: Any
    max_length: int | None
    pad_to_multiple_of: int | None
    truncation: bool
    pad_to_buckets: Sequence[int] | None
    pad_values: PadValues | None
    columns: Sequence[str] | None

    def _layout(self, padder: Any = None) -> PadOptions:
        """For the tokenizer, or for another `padder` that has its attributes."""
        return pad_options_of(
            self.tokenizer if padder is None else padder,
            self._warn_once,
            self.padding,
            self.max_length,
            self.pad_to_multiple_of,
            self.truncation,
            self.pad_to_buckets,
            self.pad_values,
            self.columns,
        )

    def _needs(self) -> Needs:
        options = self._layout()
        cut = None if options.cut is None else options.cut[0]
        return Needs("padded", options.main, options.fields, width=options.width, cut=cut)

    def _padded_rows(
        self, rows: Any, framework: str, task: Task, label_pad: int | None = None
    ) -> dict[str, Any]:
        layout, warn = self._layout(), self._warn_once
        return pad_rows(self.tokenizer, rows, layout, framework, warn, task, label_pad).columns
