"""What a vision-language model's config and processor say about the tokens of its images."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.collation.vocabulary import id_of
from fastcollate.errors import RowError
from fastcollate.protocols import Array, Columns

_QWEN_IMAGE = "<|image_pad|>"
_SPELLINGS = {
    "image": (_QWEN_IMAGE, "<image_soft_token>", "<image>"),
    "video": ("<|video_pad|>", "<video>"),
}
_COLUMNS = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}
# The families whose positions we make, and whether each frame of a video is a grid by itself.
_MROPE = {"qwen2_vl": False, "qwen2_5_vl": False, "qwen3_vl": True, "qwen3_vl_moe": True}
_PASS_CONFIG = "pass config=model.config"
# transformers 5.27 looks up Gemma's image blocks by a token's position, not its place in a pack.
IMAGE_BLOCKS = (
    "in this model the tokens of an image see each other, for which packs are unsupported"
)


def has_image_blocks(placed: _native.Placed) -> bool:
    types = placed.columns.get("token_type_ids")
    return bool(placed.entries) and types is not None and bool(types.any())


def _first(*found: Any) -> Any:
    return next((value for value in found if value is not None), None)


def _at(holder: object, path: str) -> Any:
    for name in path.split("."):
        holder = getattr(holder, name, None)
    return holder


@dataclass(frozen=True)
class Vision:
    processor: Any
    config: Any
    # The token that stands for each kind of media, where that is known.
    ids: dict[str, int]
    has_grids: bool

    @classmethod
    def of(cls, processor: Any, config: Any) -> Vision:
        tokenizer, ids = getattr(processor, "tokenizer", processor), {}

        def known(token: str) -> int | None:
            return id_of(tokenizer, token) if hasattr(tokenizer, "convert_tokens_to_ids") else None

        for kind, spellings in _SPELLINGS.items():
            # Gemma's processor has that name for the token before an image, so it comes last.
            given = [_at(holder, f"{kind}_token_id") for holder in (config, tokenizer, processor)]
            if (index := _first(*given, *map(known, spellings))) is not None:
                ids[kind] = int(index)
        text = _at(config, "text_config") or config
        rope = _first(_at(text, "rope_parameters"), _at(text, "rope_scaling"), {})
        has_grids = _at(config, "model_type") in _MROPE or "mrope_section" in rope
        if config is None:
            has_grids = "image" in ids and ids["image"] == known(_QWEN_IMAGE)
        return cls(processor, config, ids, has_grids)

    def check(self, placed: _native.Placed, hides: bool) -> None:
        """Refuses a row whose tokens don't match its media. With `hides`, they get no labels."""
        columns, entries = placed.columns, {name: np.array(n) for name, n in placed.entries}
        for kind, (pixels, grid) in _COLUMNS.items():
            if kind not in self.ids:
                if pixels in entries:
                    raise ValueError(f"found no {kind} token in the processor; {_PASS_CONFIG}")
                continue
            found = np.array(_native.count_tokens(placed, self.ids[kind], hides))
            # An image's frames may stand for a video.
            if (
                kind == "video"
                and pixels not in entries
                and self.ids[kind] == self.ids.get("image")
            ):
                continue
            counts = entries.get(pixels, np.zeros_like(found))
            # Joining leaves out rows that are empty.
            found = np.append(found, np.zeros(len(counts) - len(found), np.int64))
            expected = None
            if grid in entries:
                expected = self._of_grids(
                    columns[grid], entries[grid], counts, found, (pixels, grid)
                )
            elif kind == "image" and pixels in entries and "image_sizes" not in entries:
                expected = self._of_images(columns, counts, found)
            is_wrong = (found > 0) != (counts > 0) if expected is None else found != expected
            if is_wrong.any():
                row = int(is_wrong.argmax())
                need = "some" if expected is None else expected[row]
                has = f"its {pixels} need {need}" if counts[row] else f"it has no {pixels}"
                raise RowError(
                    f"{found[row]} {kind} tokens, but {has}; process the row again, without "
                    "truncation, or leave it out",
                    row,
                    "input_ids",
                )

    def _of_grids(
        self, grids: Array, per_row: Array, patches: Array, found: Array, names: tuple[str, str]
    ) -> Array:
        if grids.shape[1:] != (3,):
            raise RowError(
                "expected (frames, height, width) for each", int(per_row.argmax()), names[1]
            )
        spanned = _sums(grids.prod(1, dtype=np.int64), per_row)
        if (spanned != patches).any():
            row = int((spanned != patches).argmax())
            problem = f"{patches[row]} patches, but {names[1]} spans {spanned[row]}"
            raise RowError(f"{problem}; process the row again", row, names[0])
        if (merge := self._merge()) is None:
            # Whatever it is, it is the same in all rows.
            ratio = (patches[found > 0] / found[found > 0]).min(initial=np.inf)
            merge = 1 if np.isinf(ratio) else max(int(ratio**0.5), 1)
        tokens: Array = patches // merge**2
        return tokens

    def _merge(self) -> int | None:
        """How many patches to a side make one token."""
        sizes = (
            _at(self.config, "vision_config.spatial_merge_size"),
            _at(self.processor, "image_processor.merge_size"),
        )
        merge: int | None = _first(*sizes)
        return merge

    def _of_images(self, columns: Columns, counts: Array, found: Array) -> Array | None:
        pixels = columns["pixel_values"]
        if "pixel_attention_mask" in columns:
            counts = _sums(columns["pixel_attention_mask"][..., 0, 0].astype(bool).sum(1), counts)
        elif pixels.ndim != 4:
            return None
        each = self._tokens_of_an_image(*pixels.shape[-2:])
        if each is None:  # Then all rows must at least agree.
            each = max(int((found // counts.clip(1)).max()), 1)
        return counts * each

    def _tokens_of_an_image(self, height: int, width: int) -> int | None:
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
        """Qwen's, for a packed batch. For a padded one the model makes them itself."""
        columns, kind = placed.columns, _at(self.config, "model_type")
        if not self.has_grids and not any(grid in columns for _, grid in _COLUMNS.values()):
            return
        if self.config is None:
            raise ValueError(
                f"this model's packs need positions in height and width; {_PASS_CONFIG}"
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
        name, merge = _COLUMNS[media][1], self.config.vision_config.spatial_merge_size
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


def _sums(values: Array, counts: Array) -> Array:
    """Of each run of `values`, where the runs have these lengths."""
    totals: Array = np.append(0, np.cumsum(values))[np.append(0, np.cumsum(counts))]
    return np.diff(totals)
