"""Pads inputs and labels that are sequences of different lengths."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native, frameworks
from fastcollate.base.protocols import Array, Column, Columns, Framework, PadValues, Rows, Tokenizer
from fastcollate.collators.shared import joining
from fastcollate.collators.shared.packed import Packed, checked
from fastcollate.collators.shared.pad_options import Labels, Padding, task_with_labels
from fastcollate.collators.shared.padder import PaddingCollator, place
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.frameworks.batch import Batch


@dataclass
class DataCollatorForSeq2Seq(PaddingCollator):
    """Pads the ids and the labels, each to its own width. With `model`, adds `decoder_input_ids`.

    >>> collator = DataCollatorForSeq2Seq(tokenizer, return_tensors="np")
    >>> rows = [{"input_ids": [7], "labels": [1, 2, 3]}, {"input_ids": [8, 9], "labels": [4]}]
    >>> collator(rows).labels.tolist()
    [[1, 2, 3], [4, -100, -100]]
    """

    tokenizer: Tokenizer
    model: Any = None
    padding: Padding = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str | None = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()
    layout: Packed | None = None

    def __call__(self, features: Rows, return_tensors: str | None = None) -> Any:
        if return_tensors is not None or self.return_tensors is not None:
            return super().__call__(features, return_tensors)
        # With `return_tensors=None`, transformers returns lists, but the labels as an array.
        return Batch(
            (name, column if name == "labels" or type(column) is list else column.tolist())
            for name, column in self.numpy_call(features).items()
        )

    def _packed_layout(self) -> Packed | None:
        if self.layout is None:
            return None
        is_encoder_decoder = getattr(
            getattr(self.model, "config", None), "is_encoder_decoder", False
        )
        if is_encoder_decoder or hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            raise ValueError(
                "an encoder-decoder can't be packed, since one attention_mask serves its encoder "
                "and its cross-attention; leave out layout="
            )
        return checked(self.layout)

    def _collator_spec(self) -> CollatorSpec:
        spec = replace(super()._collator_spec(), targets=("labels", "label"))
        return spec if self.layout is None else replace(spec, objective="causal")

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        decodes, layout = hasattr(self.model, "prepare_decoder_input_ids_from_labels"), self.layout
        kind: Labels = "decoded" if decodes else "sequence"
        task = task_with_labels(kind, self.label_pad_token_id, layout is not None)
        placed = place(self.tokenizer, rows, self._pad_options(), framework, self, task)
        columns = placed.columns
        labels = columns["labels"] = columns.pop("label" if "label" in columns else "labels", None)
        if layout is not None:
            if labels is not None:
                _native.hide_first_labels(placed, self.label_pad_token_id)
            joining.add_boundaries(placed, layout, framework)
        if decodes and labels is not None:
            columns["decoder_input_ids"] = self._decoder_inputs(labels, framework)
        return columns

    def _decoder_inputs(self, labels: Array, framework: Framework) -> Column:
        torch = sys.modules.get("torch")
        takes = "pt" if torch and isinstance(self.model, torch.nn.Module) else framework
        tensor = frameworks.wrapper(takes)(labels)
        inputs = self.model.prepare_decoder_input_ids_from_labels(labels=tensor)
        if takes == framework:
            return inputs
        return _native.cast("decoder_input_ids", inputs, framework)
