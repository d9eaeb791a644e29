"""Pads audio and transcripts, each in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.collation import audio
from fastcollate.collation.base import move_last
from fastcollate.collation.needs import Needs
from fastcollate.collation.pad_options import PadOptions, PadValues, width_of
from fastcollate.collation.padder import PaddingCollator
from fastcollate.collation.parts import Parts, depth
from fastcollate.options import count

_WHISPER_START = "<|startoftranscript|>"


@dataclass
class DataCollatorForSpeech(PaddingCollator):
    """Pads waveforms or frames as the processor's feature extractor does, and labels with -100.

    >>> from transformers import Wav2Vec2FeatureExtractor
    >>> collator = DataCollatorForSpeech(Wav2Vec2FeatureExtractor(), return_tensors="np")
    >>> rows = [{"input_values": [0.5, 1], "labels": [7]}, {"input_values": [2], "labels": [8, 9]}]
    >>> batch = collator(rows)
    >>> batch.input_values.tolist(), batch.labels.tolist()
    ([[0.5, 1.0], [2.0, 0.0]], [[7, -100], [8, 9]])

    Args:
        processor: A processor with a `feature_extractor`, or the feature extractor itself.
        padding: As in `DataCollatorWithPadding`, like the other options of width. They count
            samples or frames, and leave the labels alone.
        decoder_start_token_id: Removed from the start of the labels, for a model such as Whisper
            that puts it there itself.
    """

    processor: Any
    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    decoder_start_token_id: int | None = None
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None

    def _needs(self) -> Needs:
        return Needs(
            "padded",
            fields=self.columns,
            width=width_of(self.pad_to_multiple_of, self.pad_to_buckets),
        )

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        extractor = getattr(self.processor, "feature_extractor", self.processor)
        layout = self._audio_layout(extractor)
        parts = Parts(rows, layout)
        if layout.main not in parts.columns:
            raise ValueError(
                f"row 0, column {layout.main!r}: missing; the rows have {list(parts.columns)}. "
                "Run the processor on them first"
            )
        padded = audio.pad_audio(extractor, parts, layout)
        rest = {name: cells for name, cells in parts.columns.items() if name not in padded}
        labels = "label" if "label" in rest else "labels"
        is_text = labels in rest and depth(parts.first(labels)) > 0
        if labels in rest and isinstance(parts.first(labels), str):
            raise ValueError(f"row 0, column {labels!r}: text, not ids; tokenize it first")
        padded |= parts.without_ids(rest, layout, framework, "decoding" if is_text else "any")
        if is_text:
            padded[labels] = self._without_start(padded[labels], labels, framework)
        columns = {name: padded[name] for name in (*parts.columns, *padded)}
        move_last(columns, labels, "labels")
        return columns

    def _audio_layout(self, extractor: Any) -> PadOptions:
        if not hasattr(extractor, "padding_value"):
            raise ValueError(
                f"a {type(extractor).__name__} has no padding_value; pass a speech processor or "
                "its feature_extractor"
            )
        layout = self._layout(extractor)
        adds_mask = bool(getattr(extractor, "return_attention_mask", False))
        return layout._replace(pad_id=extractor.padding_value, adds_mask=adds_mask)

    def _without_start(self, labels: Any, name: str, framework: str) -> Any:
        if labels.ndim != 2 or labels.size == 0:
            return labels
        if self.decoder_start_token_id is None:
            self._warn_of_start(labels[0, 0].item())
            return labels
        starts = labels[:, 0] == count("decoder_start_token_id", self.decoder_start_token_id, 0)
        if starts.all():
            return _native.cast(name, labels[:, 1:], framework, labels.dtype)
        if starts.any():
            raise ValueError(
                f"row {np.argmin(starts)}, column {name!r}: no decoder_start_token_id at the "
                f"start, but row {np.argmax(starts)} has it; tokenize all rows alike"
            )
        return labels

    def _warn_of_start(self, first: Any) -> None:
        to_id = getattr(getattr(self.processor, "tokenizer", None), "convert_tokens_to_ids", None)
        if to_id is None or to_id(_WHISPER_START) != first:
            return
        # An unknown token has an id too.
        if self.processor.tokenizer.convert_ids_to_tokens(first) == _WHISPER_START:
            self._warn_once(
                "start",
                f"the labels begin with {_WHISPER_START}, which the model adds again, so it would "
                f"train on two; pass decoder_start_token_id={first} to remove it",
            )
