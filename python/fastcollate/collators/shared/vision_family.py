"""What a vision-language model's config and processor say about the tokens of its images."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Columns
from fastcollate.collators.shared.vocabulary import id_of

_QWEN_IMAGE = "<|image_pad|>"
_SPELLINGS = {
    "image": (_QWEN_IMAGE, "<image_soft_token>", "<image>"),
    "video": ("<|video_pad|>", "<video>"),
}
# These processors' `image_token_id` only marks where an image goes. The token given here is the one
# that stands for the image's patches.
_PATCH_TOKENS = {"llama4": "<|patch|>", "molmo2": "<im_patch>", "ovis2": "<IMG_ATOM>"}
GRIDS = {"image": "image_grid_thw", "video": "video_grid_thw"}
# The families whose M-RoPE position ids we make, and whether each video frame is a separate grid.
_MROPE = {"qwen2_vl": False, "qwen2_5_vl": False, "qwen3_vl": True, "qwen3_vl_moe": True}
PASS_CONFIG = "pass config=model.config"
# transformers 5.27 looks up Gemma's image blocks by a token's position, not its place in a pack.
IMAGE_BLOCKS = "this model makes its own attention mask for images, so packs are unsupported"
# Columns that only such models have: Gemma 4, Molmo and Mllama.
_BLOCK_COLUMNS = (
    "image_position_ids",
    "video_position_ids",
    "image_grids",
    "video_grids",
    "aspect_ratio_ids",
)


def has_image_blocks(placed: _native.Placed) -> bool:
    """Whether the batch's columns show that the model masks its images in a way of its own."""
    columns = placed.columns
    types = columns.get("token_type_ids")
    has_types = bool(placed.entries) and types is not None and bool(types.any())
    return has_types or any(name in columns for name in _BLOCK_COLUMNS)


def _first(*found: Any) -> Any:
    return next((value for value in found if value is not None), None)


def _at(holder: object, path: str) -> Any:
    for name in path.split("."):
        holder = getattr(holder, name, None)
    return holder


def _family(processor: Any, config: Any) -> str:
    """transformers' name for the model, such as "gemma4". Empty for a tokenizer alone."""
    if model_type := _at(config, "model_type"):
        return str(model_type)
    for cls in type(processor).__mro__:
        if match := re.fullmatch(r"transformers\.models\.(\w+)\.processing_\w+", cls.__module__):
            return match[1]
    return ""


def _own_columns(family: str, has_audio: bool) -> tuple[str, ...]:
    """This family's media columns whose names mean something else in other models."""
    if has_audio:
        return "input_features", "input_features_mask"
    if family.startswith("minicpm"):
        return "target_sizes", "target_sizes_videos"
    return ("cross_attention_mask",) if family in ("mllama", "") else ()


@dataclass(frozen=True)
class Vision:
    processor: Any
    config: Any
    family: str
    # The token that stands for each kind of media, where that is known.
    ids: dict[str, int]
    # The tokens that get no label: `ids`, and any others that the processor counts as part of an
    # image, such as a line break.
    unlabelled_ids: frozenset[int]
    # The columns to concatenate in this family, besides the standard media columns.
    own_columns: tuple[str, ...]
    has_grids: bool

    @classmethod
    def of(cls, processor: Any, config: Any) -> Vision:
        tokenizer, family = getattr(processor, "tokenizer", processor), _family(processor, config)

        def known(token: str | None) -> int | None:
            can_look_up = token is not None and hasattr(tokenizer, "convert_tokens_to_ids")
            return id_of(tokenizer, str(token)) if can_look_up else None

        # Gemma's audio lies between a "beginning of audio" token and an end token.
        has_audio = _first(_at(config, "boa_token_id"), _at(tokenizer, "boa_token")) is not None
        # A processor reports the unknown token's id for a token that its tokenizer lacks.
        unknown = _at(tokenizer, "unk_token_id")
        patch_id = known(_at(tokenizer, "image_patch_token") or _PATCH_TOKENS.get(family))
        ids, listed = {}, set[Any]()
        for kind in ("image", "video", "audio")[: 2 + has_audio]:
            found = [
                _at(config, f"{kind}_token_id"),
                patch_id if kind == "image" else None,
                _at(tokenizer, f"{kind}_token_id"),
                # Tried late, since in Gemma 3's processor this is the token before an image.
                _at(processor, f"{kind}_token_id"),
                *map(known, _SPELLINGS.get(kind, ())),
            ]
            if (index := _first(*found)) is not None:
                ids[kind] = int(index)
            if processor is not tokenizer:
                listed.update(_at(processor, f"{kind}_token_ids") or ())
        unlabelled = frozenset(map(int, listed - {None, unknown})).union(ids.values())
        text = _at(config, "text_config") or config
        rope = _first(_at(text, "rope_parameters"), _at(text, "rope_scaling"), {})
        has_grids = _at(config, "model_type") in _MROPE or "mrope_section" in rope
        if config is None:
            has_grids = "image" in ids and ids["image"] == known(_QWEN_IMAGE)
        own_columns = _own_columns(family, has_audio)
        return cls(processor, config, family, ids, unlabelled, own_columns, has_grids)

    def merge_size(self) -> int | None:
        """The side, in patches, of the square that is merged into one token; `None` if unknown."""
        sizes = (
            _at(self.config, "vision_config.spatial_merge_size"),
            _at(self.processor, "image_processor.merge_size"),
        )
        merge: int | None = _first(*sizes)
        return merge

    def pooling_size(self) -> int | None:
        """Gemma 4's equivalent of `merge_size`; `None` for other families."""
        sizes = (
            _at(self.config, "vision_config.pooling_kernel_size"),
            _at(self.processor, "image_processor.pooling_kernel_size"),
        )
        return _first(*sizes) if self.family == "gemma4" else None

    def has_causal_images(self) -> bool:
        """Whether this is one of the Gemma 4 models that treat an image's tokens as any others."""
        text = _at(self.config, "text_config")
        return self.family == "gemma4" and not getattr(text, "use_bidirectional_attention", True)

    def tokens_of_an_image(self, height: int, width: int) -> int | None:
        config, processor = self.config, self.processor
        kind, patch = _at(config, "model_type"), _at(config, "vision_config.patch_size")
        if kind == "idefics3":
            return int((height // patch) * (width // patch) // config.scale_factor**2)
        if kind == "llava" and _at(config, "vision_config.model_type") == "clip_vision_model":
            has_class_token = config.vision_feature_select_strategy == "full"
            return int((height // patch) * (width // patch) + has_class_token)
        if type(processor).__name__ == "LlavaProcessor" and (patch := processor.patch_size):
            extra = processor.num_additional_image_tokens - (
                processor.vision_feature_select_strategy == "default"
            )
            return int((height // patch) * (width // patch) + extra)
        lengths = _at(processor, "image_seq_length"), _at(processor, "image_seq_len")
        each: int | None = _first(_at(config, "mm_tokens_per_image"), *lengths)
        return each

    def add_positions(self, placed: _native.Placed) -> None:
        """Adds Qwen's M-RoPE position ids to a packed batch. With padding, the model makes them."""
        columns, kind = placed.columns, _at(self.config, "model_type")
        if not self.has_grids and not any(grid in columns for grid in GRIDS.values()):
            return
        if self.config is None:
            raise ValueError(
                f"this model's packs need positions in height and width; {PASS_CONFIG}"
            )
        if kind not in _MROPE:
            raise ValueError(
                f"packs are unsupported for the positions of {kind}; leave out layout="
            )
        if "position_ids" not in columns:
            raise ValueError("this model's packs need positions; leave return_position_ids=True")
        _native.add_mrope(
            placed,
            [(index, list(self._grids(columns, media))) for media, index in self.ids.items()],
        )

    def _grids(self, columns: Columns, media: str) -> Iterator[tuple[int, int, int, float]]:
        name, merge = GRIDS[media], self.config.vision_config.spatial_merge_size
        grids = columns[name].tolist() if name in columns else []
        intervals = np.ones(len(grids), np.float32)
        if media == "video" and self.config.model_type == "qwen2_5_vl":
            intervals = np.asarray(columns.get("second_per_grid_ts", intervals), np.float32)
            if len(intervals) != len(grids):
                raise RowError("expected one number for each video", None, "second_per_grid_ts")
            intervals = intervals * np.float32(self.config.vision_config.tokens_per_second)
        is_by_frame = _MROPE[self.config.model_type]
        for (frames, height, width), interval in zip(grids, intervals.tolist(), strict=True):
            grid = 1 if is_by_frame else frames, height // merge, width // merge, interval
            yield from [grid] * (frames if is_by_frame else 1)
