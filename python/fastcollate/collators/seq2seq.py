"""Pads inputs and labels that are sequences of different lengths."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native, frameworks
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import PadValues
from fastcollate.collation.padder import PaddingCollator
from fastcollate.frameworks.batch import Batch


@dataclass
class DataCollatorForSeq2Seq(PaddingCollator):
    """Pads the ids and the labels, each to its own width. With `model`, adds `decoder_input_ids`.

    >>> collator = DataCollatorForSeq2Seq(tokenizer, return_tensors="np")
    >>> rows = [{"input_ids": [7], "labels": [1, 2, 3]}, {"input_ids": [8, 9], "labels": [4]}]
    >>> collator(rows).labels.tolist()
    [[1, 2, 3], [4, -100, -100]]
    """

    tokenizer: Any
    model: Any = None
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str | None = "pt"
    _: KW_ONLY
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None

    def __call__(self, features: Any, return_tensors: str | None = None) -> Any:
        if return_tensors is not None or self.return_tensors is not None:
            return super().__call__(features, return_tensors)
        # With no framework, transformers gives the inputs as lists and the labels as an array.
        return Batch(
            (name, column if name == "labels" or type(column) is list else column.tolist())
            for name, column in self.numpy_call(features).items()
        )

    def _needs(self) -> Needs:
        return replace(super()._needs(), targets=("labels", "label"))

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        decodes = hasattr(self.model, "prepare_decoder_input_ids_from_labels")
        columns = self._padded_rows(
            rows, framework, "decoding" if decodes else "sequences", self.label_pad_token_id
        )
        labels = columns["labels"] = columns.pop("label" if "label" in columns else "labels", None)
        if decodes and labels is not None:
            columns["decoder_input_ids"] = self._decoder_inputs(labels, framework)
        return columns

    def _decoder_inputs(self, labels: Any, framework: str) -> Any:
        torch = sys.modules.get("torch")
        takes = "pt" if torch and isinstance(self.model, torch.nn.Module) else framework
        tensor = frameworks.wrapper(takes)(labels)
        inputs = self.model.prepare_decoder_input_ids_from_labels(labels=tensor)
        if takes == framework:
            return inputs
        return _native.cast("decoder_input_ids", inputs, framework)
