"""Checks a batch with images: each row's tokens against its media, and whether it can be packed."""

from __future__ import annotations

import numpy as np

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Array, Columns
from fastcollate.collators.shared.reporter import Reporter
from fastcollate.collators.shared.vision_family import (
    GRIDS,
    IMAGE_BLOCKS,
    PASS_CONFIG,
    Vision,
    has_image_blocks,
)

# The columns in which each kind of media may be.
_VALUES = {
    "image": ("pixel_values", "pixel_values_images"),
    "video": ("pixel_values_videos",),
    "audio": ("input_features",),
}
# In these families, rows get the same logits in a pack as alone. The tests run each.
PACKABLE = frozenset(
    {
        "gemma4",
        "idefics3",
        "internvl",
        "llava",
        "llava_next",
        "llava_onevision",
        "mistral3",
        "pixtral",
        "qwen2_5_vl",
        "qwen2_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
    }
)
# With any of these columns, an image's count of tokens does not follow from its pixels' shape.
_VARYING_SIZE = ("image_sizes", "num_local_patches", "target_sizes")

# For each column of media, how many entries each row has.
Entries = dict[str, Array]


def check_media(vision: Vision, placed: _native.Placed) -> None:
    """Refuses a row whose tokens don't match its images, videos or audio."""
    columns, entries = placed.columns, {name: np.array(n) for name, n in placed.entries}
    found = {kind: _native.count_tokens(placed, index, False) for kind, index in vision.ids.items()}
    # Joining leaves out rows that are empty.
    rows = max([0, *map(len, entries.values()), *map(len, found.values())])
    tokens = {kind: np.array(counts + [0] * (rows - len(counts))) for kind, counts in found.items()}
    # In some families, such as GLM-4V, image tokens stand for the frames of a video.
    videos = entries.get("pixel_values_videos", np.zeros(rows, np.int64)) > 0
    shares_token = "image" in tokens and vision.ids.get("video") == vision.ids["image"]
    if shares_token or ("image" in tokens and videos.any() and not np.any(tokens.get("video"))):
        tokens.pop("video", None)
        has_frames = videos & (tokens["image"] > 0) & (shares_token or not _is_qwen(vision))
        if (has_frames != videos).any():
            raise _mismatch(int((has_frames != videos).argmax()), 0, "video", "some")
    elif videos.any() and "video" not in tokens:
        raise _no_token(vision, "video")
    else:
        has_frames = np.zeros(rows, bool)
    if "pixel_values" in entries and "image" not in tokens:
        raise _no_token(vision, "image")

    for kind, given in tokens.items():
        name = next((name for name in _VALUES[kind] if name in entries), None)
        counts = np.zeros_like(given) if name is None else _counts(name, columns, entries)
        is_checked = ~has_frames if kind == "image" else np.ones(rows, bool)
        expected = name and _expected(vision, kind, columns, entries, counts, given * is_checked)
        is_wrong = (given > 0) != (counts > 0) if expected is None else given != expected
        if (is_wrong := is_wrong & is_checked).any():
            row = int(is_wrong.argmax())
            need = "some" if expected is None else expected[row]
            if not entries.keys() & _VALUES[kind]:
                _refuse_unknown_columns(columns)
            raise _mismatch(row, given[row], kind, need if counts[row] else None)


def check_packable(vision: Vision, placed: _native.Placed, reporter: Reporter) -> None:
    """Refuses a packed batch that the model would get wrong, and warns if we can't tell."""
    # PaliGemma's token types are all 0 in rows without a suffix, which hides its mask from us.
    has_blocks = has_image_blocks(placed) or vision.family == "paligemma"
    if has_blocks and not vision.has_causal_images():
        raise ValueError(f"{IMAGE_BLOCKS}; leave out layout= and pack=")
    if placed.entries and vision.family not in PACKABLE:
        model = f"{vision.family} models" if vision.family else "this model"
        reporter._warn_once(
            "unknown family",
            f"fastcollate does not know whether packing changes the outputs of {model}. Run "
            "fastcollate.check_packing(model, collator, rows=rows) on a few of your rows, or "
            f"{'leave out layout= and pack=' if vision.family else PASS_CONFIG}",
        )


def _is_qwen(vision: Vision) -> bool:
    """Whether the model is a Qwen. An unknown family, as with only a tokenizer, counts as one."""
    return vision.family.startswith("qwen") or not vision.family


def _mismatch(row: int, found: int, kind: str, need: object) -> RowError:
    name = _VALUES[kind][0]
    has = f"it has no {name}" if need is None else f"its {name} need {need}"
    advice = "process the row again, without truncation, or leave it out"
    return RowError(f"{found} {kind} tokens, but {has}; {advice}", row, "input_ids")


def _no_token(vision: Vision, kind: str) -> ValueError:
    if vision.config is None:
        return ValueError(f"found no {kind} token in the processor; {PASS_CONFIG}")
    return ValueError(
        f"found no {kind} token in the processor or the config; models whose text has no tokens "
        f"for its {kind}s are unsupported"
    )


def _refuse_unknown_columns(columns: Columns) -> None:
    """Raises for Phi-4 and Fuyu, which keep their images in columns whose layout we don't know."""
    for name in ("image_pixel_values", "image_patches"):
        if name in columns:
            raise RowError("models with their images in this column are unsupported", None, name)


def _counts(name: str, columns: Columns, entries: Entries) -> Array:
    """How many entries of the column each row has, not counting blank images that pad the row."""
    if name == "pixel_values" and "aspect_ratio_ids" in entries:
        return _sums((columns["aspect_ratio_ids"] > 0).sum(1), entries["aspect_ratio_ids"])
    if name == "pixel_values" and "pixel_attention_mask" in entries and columns[name].ndim == 5:
        mask = columns["pixel_attention_mask"]
        is_real = mask[..., 0, 0] if mask.ndim == 4 else mask
        return _sums(is_real.astype(bool).sum(1), entries["pixel_attention_mask"])
    return entries[name]


def _expected(
    vision: Vision, kind: str, columns: Columns, entries: Entries, counts: Array, found: Array
) -> Array | None:
    """How many tokens each row's media need, or `None` if that is not known."""
    if kind == "audio":
        if vision.family != "gemma4" or "input_features_mask" not in entries:
            return None
        # Two convolutions each keep every second frame.
        frames = columns["input_features_mask"][:, ::4].astype(bool).sum(1)
        return _sums(frames, entries["input_features_mask"])
    if GRIDS[kind] in entries:
        return _of_grids(vision, kind, columns, entries, counts, found)
    if (positions := f"{kind}_position_ids") in entries:
        if (pooling := vision.pooling_size()) is None:
            return None
        patches = (columns[positions] != -1).all(-1).sum(1)
        return _sums(patches // pooling**2, entries[positions])
    if kind == "video" or "pixel_values" not in entries or entries.keys() & _VARYING_SIZE:
        return None
    if "aspect_ratio_ids" in entries:
        return counts
    pixels = columns["pixel_values"]
    if pixels.ndim != 4 and np.ndim(columns.get("pixel_attention_mask", ())) != 4:
        return None
    each = vision.tokens_of_an_image(*pixels.shape[-2:])
    if each is None:  # The count is unknown, but must be the same for every image.
        each = max(int((found // counts.clip(1)).max()), 1)
    return counts * each


def _of_grids(
    vision: Vision, kind: str, columns: Columns, entries: Entries, patches: Array, found: Array
) -> Array | None:
    name = GRIDS[kind]
    grids, per_row = columns[name], entries[name]
    if grids.shape[1:] != (3,):
        raise RowError("expected (frames, height, width) for each", int(per_row.argmax()), name)
    spanned = _sums(grids.prod(1, dtype=np.int64), per_row)
    if (spanned != patches).any():
        row = int((spanned != patches).argmax())
        problem = f"{patches[row]} patches, but {name} spans {spanned[row]}"
        raise RowError(f"{problem}; process the row again", row, _VALUES[kind][0])
    # Other families pool a video's frames, or add a token to each line of an image.
    if not _is_qwen(vision) and (kind == "video" or vision.family.startswith(("hunyuan", "hy_"))):
        return None
    if (sizes := f"{kind}_merge_sizes") in entries:
        return _sums(grids.prod(1, dtype=np.int64) // columns[sizes] ** 2, per_row)
    if (merge := vision.merge_size()) is None:
        # The merge size is unknown but the same in all rows, so it is inferred from them.
        ratio = (patches[found > 0] / found[found > 0]).min(initial=np.inf)
        merge = 1 if np.isinf(ratio) else max(int(ratio**0.5), 1)
    tokens: Array = patches // merge**2
    return tokens


def _sums(values: Array, counts: Array) -> Array:
    """Sums consecutive runs of `values`. `counts` has the length of each run."""
    totals: Array = np.append(0, np.cumsum(values))[np.append(0, np.cumsum(counts))]
    return np.diff(totals)
