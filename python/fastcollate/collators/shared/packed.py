"""The layout that puts several documents on a line."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fastcollate.base.arguments import integer
from fastcollate.collators.shared.joining import joining_of, mask_dtype_name
from fastcollate.collators.shared.pad_options import Joining


@dataclass(frozen=True, kw_only=True)
class Packed:
    """The `layout=` that joins documents end to end, with the columns that keep them apart.

    >>> layout = Packed(capacity=4)
    >>> collator = DataCollatorForLanguageModeling(tokenizer, mlm=False, layout=layout)
    >>> batch = collator([{"input_ids": [7, 8]}, {"input_ids": [9]}], "np")
    >>> batch.input_ids.tolist(), batch.position_ids.tolist()
    ([[7, 8, 9, 0]], [[0, 1, 0, 0]])

    Args:
        capacity: The width of the batch. A row that is a pack gets a line of its own, and other
            rows fill the lines in order. Without it, all rows share one line.
        block_mask: `"causal"` or `"bidirectional"` adds an additive `attention_mask` of shape
            (lines, 1, width, width), which keeps documents apart without flash attention.
        mask_dtype: The block mask's dtype, which must be the model's: `"float32"` (default),
            `"bfloat16"`, `"float16"` or `"float64"`, by name or as the framework's dtype.
        position_ids_start: The position of each document's first token: 2 for RoBERTa.
        return_position_ids: Adds `position_ids`.
        return_flash_attn_kwargs: Adds `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and
            `max_length_k`, which flash attention needs.
        return_seq_idx: Adds `seq_idx`, the number of each token's document in the batch.
        return_segment_ids: Adds `segment_ids`: each line's documents from 1, and padding as 0.
        pad_token_id: The id that fills a line. No document sees it. Defaults to the tokenizer's,
            or else 0.
    """

    capacity: int | None = None
    block_mask: Literal["causal", "bidirectional"] | None = None
    mask_dtype: object = None
    position_ids_start: int = 0
    return_position_ids: bool = True
    return_flash_attn_kwargs: bool = False
    return_seq_idx: bool = False
    return_segment_ids: bool = False
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        self._joining(None)
        mask_dtype_name(self.mask_dtype)
        integer("position_ids_start", self.position_ids_start)

    def _joining(self, tokenizer_pad_id: int | None) -> Joining:
        chosen = self.pad_token_id
        pad_id = (tokenizer_pad_id or 0) if chosen is None else chosen
        return joining_of(self.capacity, self.block_mask, pad_id)


def refuse(layout: object, reason: str) -> None:
    if layout is not None:
        raise ValueError(
            f"this objective has no packed layout, since {reason}; leave out layout=, and each "
            "document of a pack gets a line of its own"
        )


def checked(layout: object) -> Packed | None:
    if layout is None or isinstance(layout, Packed):
        return layout
    raise ValueError(f"layout must be fastcollate.Packed(...), or None to pad, not {layout!r}")
