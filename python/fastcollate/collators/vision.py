"""Text with images and videos."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native
from fastcollate.base.protocols import Columns, Framework, PadValues, Rows, Tokenizer
from fastcollate.collators.shared import causal_labels, joining
from fastcollate.collators.shared.objective import ObjectiveCollator, widen
from fastcollate.collators.shared.packed import Packed, checked
from fastcollate.collators.shared.pad_options import Task
from fastcollate.collators.shared.padder import report
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.collators.shared.vision_checks import check_media, check_packable
from fastcollate.collators.shared.vision_family import Vision

_TASK = Task("per token", has_objective=True, widens_ids=True)


@dataclass
class DataCollatorForVisionLanguage(ObjectiveCollator):
    """Pads or packs rows that a processor has made, and concatenates their images and videos.

    >>> from transformers import Qwen2VLConfig
    >>> config = Qwen2VLConfig(image_token_id=5)
    >>> image = {"pixel_values": np.ones((8, 1176), "float32"), "image_grid_thw": [[1, 2, 4]]}
    >>> rows = [{"input_ids": [7, 5, 5, 8], **image}, {"input_ids": [9, 8]}]
    >>> batch = DataCollatorForVisionLanguage(tokenizer, config=config, return_tensors="np")(rows)
    >>> batch.labels.tolist(), batch.pixel_values.shape
    ([[7, -100, -100, 8], [9, 8, -100, -100]], (8, 1176))

    Rows that have `labels` keep them. Otherwise the labels are the ids, with -100 at the padding
    and at the tokens of images, videos and audio.

    Args:
        processor: The model's processor, or its tokenizer.
        config: The model's config. Qwen's packs need it, and it makes the count of each row's
            image tokens exact where the processor doesn't.
        layout: `Packed(...)` to join the rows.
        loss_mask: A column that is 0 where the labels are to be -100.
        concatenate: Further columns of which a row has an entry for each image.
    """

    processor: Any
    _: KW_ONLY
    config: Any = None
    layout: Packed | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    loss_mask: str | None = None
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()

    @property
    def tokenizer(self) -> Tokenizer:  # type: ignore[override]
        """The processor's tokenizer, or `processor` itself if that is a tokenizer."""
        tokenizer: Tokenizer = getattr(self.processor, "tokenizer", self.processor)
        return tokenizer

    def _packed_layout(self) -> Packed | None:
        return checked(self.layout)

    def _collator_spec(self) -> CollatorSpec:
        spec = replace(super()._collator_spec(), objective="causal")
        if self.loss_mask is None:
            return replace(spec, trains_on_prompt="unless labelled")
        return replace(spec, reads=(self.loss_mask,))

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        key = id(self.processor), id(self.config)
        vision = self._cached("vision", key, lambda: Vision.of(self.processor, self.config))
        options = self._pad_options(self.pad_values, self.loss_mask)
        concatenated = [*(options.concatenated or ()), *vision.own_columns]
        options = options._replace(
            ids="input_ids", adds_mask=True, has_media=True, concatenated=concatenated
        )
        placed = _native.place(rows, options, framework, _TASK)
        report(placed, self.tokenizer, options, self)
        columns = placed.columns
        widen(columns, framework)
        has_labels = columns.get("labels") is not None
        causal_labels.label(placed, None, True, self.loss_mask, self)
        check_media(vision, placed)
        if not has_labels:
            for index in vision.unlabelled_ids:
                _native.count_tokens(placed, index, True)
        if (tiles := columns.get("aspect_ratio_mask")) is not None:
            # Mllama's processor leaves the first tile of each blank image unmasked.
            tiles[..., :1] = 1
        if (layout := self.layout) is not None:
            joining.add_boundaries(placed, layout, framework)
            vision.add_positions(placed)
            check_packable(vision, placed, self)
        return columns
