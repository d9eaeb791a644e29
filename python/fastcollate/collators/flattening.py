"""Joins rows into one sequence, with no padding."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.memoize import memoized
from fastcollate.base.protocols import Columns, Framework, Rows
from fastcollate.collators.default import DefaultDataCollator
from fastcollate.collators.shared import causal_labels, joining
from fastcollate.collators.shared.pad_options import PadOptions, Task, field_names
from fastcollate.collators.shared.reporter import MASK_THE_PADDING, PROMPT_MASKS, prompt_notice
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.collators.shared.vision_family import IMAGE_BLOCKS, has_image_blocks

_KEEP_IT = "Pass keep_columns=[NAME] if it has a value for each token, or else remove it"
_INSTEAD = "use DataCollatorForVisionLanguage(processor, config=model.config, layout=Packed())"
_NEEDS_GRIDS = (
    f"these images need positions in height and width, which flattening lacks; {_INSTEAD}"
)
_NEEDS_LABELS = (
    f"the rows have no labels, so their image tokens get some; add labels, or {_INSTEAD}"
)


@dataclass
class DataCollatorWithFlattening(DefaultDataCollator):
    """Joins the rows into shape (1, tokens), with the columns that keep them apart in attention.

    >>> batch = DataCollatorWithFlattening("np")([{"input_ids": [7, 8]}, {"input_ids": [9, 5]}])
    >>> batch.labels.tolist(), batch.position_ids.tolist()
    ([[-100, 8, -100, 5]], [[0, 1, 0, 1]])

    A row may be a pack of several documents, marked by `seq_lengths` or by `position_ids` that
    restart. With a `capacity`, each pack is padded to it on a line of its own:

    >>> packs = [{"input_ids": [7, 8, 9], "seq_lengths": [2, 1]}] * 2
    >>> DataCollatorWithFlattening("np", capacity=4, return_segment_ids=True)(packs).segment_ids
    array([[1, 1, 2, 0],
           [1, 1, 2, 0]], dtype=int32)

    Beyond transformers' arguments:
        loss_mask: A column that is 0 where the labels are to be -100.
        block_mask: `"causal"` or `"bidirectional"` adds an additive `attention_mask` of shape
            (lines, 1, width, width), which keeps documents apart without flash attention.
        mask_dtype: The block mask's dtype, as in `Packed`.
        keep_columns: Further columns to join, such as `token_type_ids`. Images and videos are
            concatenated, and the rest are left out.
        capacity: The width of the batch. Rows that are not packs fill the lines in order.
        pad_token_id: The id that fills a line up to `capacity`. No document sees it.
        return_segment_ids: Adds `segment_ids`: each line's documents from 1, and padding as 0.
    """

    _: KW_ONLY
    return_position_ids: bool = True
    separator_id: int = -100
    return_flash_attn_kwargs: bool = False
    return_seq_idx: bool = False
    position_ids_start: int = 0
    loss_mask: str | None = None
    block_mask: Literal["causal", "bidirectional"] | None = None
    capacity: int | None = None
    pad_token_id: int | None = 0
    return_segment_ids: bool = False
    mask_dtype: object = None
    keep_columns: Sequence[str] = ()

    def __call__(
        self, features: Rows, return_tensors: str | None = None, separator_id: int | None = None
    ) -> Any:
        if separator_id is None:
            return super().__call__(features, return_tensors)
        # Changes a copy, since other threads may use this collator. Both share the set `_warned`.
        vars(self).setdefault("_warned", set())
        other = copy.copy(self)
        other.separator_id = separator_id
        return super(DataCollatorWithFlattening, other).__call__(features, return_tensors)

    def _collator_spec(self) -> CollatorSpec:
        return CollatorSpec(
            "packed",
            fields=self.columns,
            reads=(*self.keep_columns, *([] if self.loss_mask is None else [self.loss_mask])),
            width=joining.line_width(
                joining.joining_of(self.capacity, self.block_mask, self.pad_token_id)
            ),
            reads_packs=True,
            objective="causal",
            trains_on_prompt="unless labelled" if self.loss_mask is None else "never",
        )

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        kept = tuple(field_names(self.keep_columns, "keep_columns")) if self.keep_columns else ()
        loss_mask = self.loss_mask
        options = _options(
            self.capacity, self.block_mask, self.pad_token_id, self.columns, loss_mask
        )
        placed = _native.place(rows, options, framework, _task(kept, loss_mask, self.keep_strings))
        columns = placed.columns
        for name in kept:
            if name not in columns:
                raise RowError(
                    "missing, or made by the collator itself; take it out of keep_columns", 0, name
                )
        if not placed.took_fast_path and placed.entries:
            self._warn_of_images(placed)
        causal_labels.label_joined(placed, self.separator_id, loss_mask)
        if (notes := placed.notes) is not None:
            self._report(notes)
        if loss_mask is not None and loss_mask not in kept:
            del columns[loss_mask]
        first = {"input_ids": columns.pop("input_ids"), "labels": columns.pop("labels")}
        last = columns.copy()
        columns.clear()
        joining.add_boundaries(placed, self, framework)
        return first | columns | last

    def _report(self, notes: _native.Notes) -> None:
        if notes.attended or notes.learnt:
            self._report_padding(notes, MASK_THE_PADDING)
        self._report_dropped(dropped := notes.dropped, _KEEP_IT)
        if notes.unread_boundaries:
            self._report_boundaries(notes)
        for name in notes.padded_with_zero:
            self._warn_of_zeros(name, f"If a loss reads it, rename it to '{name}_labels'")
        for name in dropped if self.loss_mask is None else ():
            if name in PROMPT_MASKS:
                self._warn_once(name, prompt_notice(name))

    def _warn_of_images(self, placed: _native.Placed) -> None:
        columns = placed.columns
        if has_image_blocks(placed):
            self._warn_once(
                "image blocks", f"{IMAGE_BLOCKS}; pad with DataCollatorForVisionLanguage"
            )
        elif "image_grid_thw" in columns or "video_grid_thw" in columns:
            self._warn_once("grids", _NEEDS_GRIDS)
        elif columns.get("labels") is None:
            self._warn_once("image labels", _NEEDS_LABELS)


@memoized
def _options(
    capacity: int | None,
    block_mask: str | None,
    pad_id: int | None,
    fields: Sequence[str] | None,
    loss_mask: str | None,
) -> PadOptions:
    return PadOptions(
        ids="input_ids",
        pad_id=pad_id,
        fields=None if fields is None else field_names(fields),
        loss_mask=loss_mask,
        joining=joining.joining_of(capacity, block_mask, pad_id),
        has_media=True,
    )


@memoized
def _task(kept: tuple[str, ...], loss_mask: str | None, keeps_strings: bool) -> Task:
    return Task(
        labels="flattened",
        only=("labels", *kept, *([] if loss_mask is None else [loss_mask])),
        widens_ids=True,
        keeps_strings=bool(keeps_strings),
        reports_dropped=True,
    )
