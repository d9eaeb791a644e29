"""Places rows for a tokenizer: in Rust, unless the tokenizer pads in its own way."""

from __future__ import annotations

from collections.abc import Sequence

from fastcollate import _native
from fastcollate.base.protocols import Framework, PadValues, Rows, Tokenizer
from fastcollate.collators.shared import custom_pad, joining
from fastcollate.collators.shared.collator import Collator
from fastcollate.collators.shared.packed import Packed
from fastcollate.collators.shared.pad_options import ANY, Padding, PadOptions, Task, pad_options_of
from fastcollate.collators.shared.reporter import REMOVE_PADDING, TOKENIZE_AGAIN, Reporter
from fastcollate.collators.shared.spec import CollatorSpec


def place(
    tokenizer: Tokenizer,
    rows: Rows,
    options: PadOptions,
    framework: Framework,
    reporter: Reporter,
    task: Task = ANY,
) -> _native.Placed:
    if custom_pad.is_overridden(tokenizer) and custom_pad.is_called_for(rows, options, task):
        placed = custom_pad.pad_rows(tokenizer, rows, options, framework, task)
    else:
        placed = _native.place(rows, options, framework, task)
    if placed.notes is not None:
        report(placed, tokenizer, options, reporter)
    return placed


def report(
    placed: _native.Placed, tokenizer: Tokenizer, options: PadOptions, reporter: Reporter
) -> None:
    if (notes := placed.notes) is None:
        return
    if options.unpadding is None:
        has_mask = placed.shares_lines or "attention_mask" in placed.columns
        reporter._report_padding(notes, padding_advice(tokenizer), tokenizer, has_mask)
    reporter._report_columns(notes, options)


def padding_advice(tokenizer: Tokenizer) -> str:
    return TOKENIZE_AGAIN if custom_pad.is_overridden(tokenizer) else REMOVE_PADDING


class TokenizerCollator(Collator):
    """A collator that takes its pad token and its side from a tokenizer.

    Each dataclass declares its fields itself, so that they come in transformers' order.
    """

    tokenizer: Tokenizer
    pad_to_multiple_of: int | None
    pad_to_buckets: Sequence[int] | None
    columns: Sequence[str] | None
    remove_padding: bool
    concatenate: Sequence[str] = ()

    def _pad_options(self) -> PadOptions:
        raise NotImplementedError

    def _packed_layout(self) -> Packed | None:
        """The packed layout, or `None` if this collator pads."""
        return None

    def _collator_spec(self) -> CollatorSpec:
        options = self._pad_options()
        cut = None if options.cut is None else options.cut.length
        if options.joining is None:
            return CollatorSpec("padded", options.ids, options.fields, width=options.width, cut=cut)
        width = joining.line_width(options.joining, options.width.multiple)
        return CollatorSpec(
            "packed", options.ids, options.fields, width=width, cut=cut, reads_packs=True
        )


class PaddingCollator(TokenizerCollator):
    """A collator with transformers' padding fields and ours."""

    padding: Padding
    max_length: int | None
    truncation: bool
    pad_values: PadValues | None

    def _pad_options(self, padder: Tokenizer | None = None) -> PadOptions:
        """The options for the tokenizer, or for `padder` if given, such as a feature extractor."""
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
            None,
            self.remove_padding,
            "" in self._token_labels,
            None if (layout := self._packed_layout()) is None else layout._joining,
            self.concatenate,
        )
