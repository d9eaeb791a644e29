"""Pads audio and transcripts, each in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.base.arguments import count
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Array, Columns, Framework, PadValues, Rows
from fastcollate.collators.shared import audio
from fastcollate.collators.shared.collator import move_last
from fastcollate.collators.shared.pad_options import ANY, Padding, PadOptions, Task, width_of
from fastcollate.collators.shared.padder import PaddingCollator
from fastcollate.collators.shared.parts import Parts, depth
from fastcollate.collators.shared.reporter import REMOVE_PADDING
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.collators.shared.tokenizer_fields import pad_roles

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
    padding: Padding = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    decoder_start_token_id: int | None = None
    truncation: bool = False
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()

    def _collator_spec(self) -> CollatorSpec:
        extractor = getattr(self.processor, "feature_extractor", self.processor)
        options = self._audio_options(extractor)
        # Whisper's features have one shape, whose last axis is time.
        frames = getattr(extractor, "nb_max_frames", None)
        width = options.width if frames is None else width_of(None, None, fixed=frames)
        cut = None if options.cut is None else options.cut.length
        return CollatorSpec("padded", fields=self.columns, width=width, cut=cut, audio=options.ids)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        extractor = getattr(self.processor, "feature_extractor", self.processor)
        options = self._audio_options(extractor)
        parts = Parts(rows, options)
        if options.ids not in parts.columns:
            problem = (
                f"missing; the rows have {list(parts.columns)}. Run the processor on them first"
            )
            raise RowError(problem, 0, options.ids)
        padded = audio.pad_audio(extractor, parts, options)
        rest = {name: cells for name, cells in parts.columns.items() if name not in padded}
        labels = "label" if "label" in rest else "labels"
        is_text = labels in rest and depth(parts.first(labels)) > 0
        if labels in rest and isinstance(parts.first(labels), str):
            raise RowError("text, not ids; tokenize it first", 0, labels)
        padded |= self._other_columns(parts, rest, options, framework, is_text)
        if is_text:
            self._remove_start(padded, labels, framework)
        columns = {name: padded[name] for name in (*parts.columns, *padded)}
        move_last(columns, labels, "labels")
        return columns

    def _other_columns(
        self, parts: Parts, rest: Columns, options: PadOptions, framework: Framework, is_text: bool
    ) -> Columns:
        """Collates the non-audio columns. The tokenizer's pad id marks padding in the labels."""
        tokenizer = getattr(self.processor, "tokenizer", None)
        unpadding = pad_roles(tokenizer) if self.remove_padding and tokenizer else options.unpadding
        options = options._replace(
            pad_id=getattr(tokenizer, "pad_token_id", None), unpadding=unpadding
        )
        placed = parts.without_ids(rest, options, framework, Task("decoded") if is_text else ANY)
        if (notes := placed.notes) is not None and not self.remove_padding:
            self._report_padding(notes, REMOVE_PADDING, tokenizer)
        return placed.columns

    def _audio_options(self, extractor: Any) -> PadOptions:
        if not hasattr(extractor, "padding_value"):
            raise ValueError(
                f"a {type(extractor).__name__} has no padding_value; pass a speech processor or "
                "its feature_extractor"
            )
        options = self._pad_options(extractor)
        adds_mask = bool(getattr(extractor, "return_attention_mask", False))
        # An extractor rounds its truncation length up to `pad_to_multiple_of`. The pad value is
        # made a float, so that silence is not mistaken for a pad token.
        cut, multiple = options.cut, options.width.multiple
        cut = cut and cut._replace(length=-(-cut.length // multiple) * multiple)
        value = extractor.padding_value
        return options._replace(
            pad_id=None if value is None else float(value), adds_mask=adds_mask, cut=cut
        )

    def _remove_start(self, columns: Columns, name: str, framework: Framework) -> None:
        labels: Array = columns[name]
        if labels.ndim != 2 or labels.size == 0:
            return
        if self.decoder_start_token_id is None:
            self._warn_of_start(labels[0, 0].item())
            return
        starts = labels[:, 0] == count("decoder_start_token_id", self.decoder_start_token_id, 0)
        if starts.all():
            # The decoder's inputs must keep that token, so they lose their last position instead.
            kept: dict[str, object] = {name: np.s_[:, 1:], "decoder_attention_mask": np.s_[:, 1:]}
            kept |= dict.fromkeys(("decoder_input_ids", "decoder_position_ids"), np.s_[:, :-1])
            for key in kept.keys() & columns.keys():
                if (column := columns[key]).shape == labels.shape:
                    columns[key] = _native.cast(key, column[kept[key]], framework, column.dtype)
        elif starts.any():
            raise RowError(
                f"no decoder_start_token_id at the start, but row {np.argmax(starts)} has it; "
                "tokenize all rows alike",
                int(np.argmin(starts)),
                name,
            )

    def _warn_of_start(self, first: float) -> None:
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
