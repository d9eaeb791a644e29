"""Batches with images, beside copying their pixels, and Qwen's positions beside the model's own."""

from functools import partial

import numpy as np
import torch

import fastcollate as fc
from fastcollate import _native
from fastcollate.collators.shared.joining import add_boundaries
from fastcollate.collators.shared.vision_family import Vision
from fastcollate.collators.vision import _TASK
from vision import END, IMAGE, START, TOKENIZER, config_of, model_of


def rows_with(features):
    """16 rows of 64 to 256 text tokens, each with an image of up to 448 pixels a side."""
    rng, rows = np.random.default_rng(0), []
    for height, width in 2 * rng.integers(8, 17, (16, 2)):
        text = rng.integers(3, IMAGE, rng.integers(64, 257)).tolist()
        ids = [*text[:9], START, *[IMAGE] * (height * width // 4), END, *text[9:]]
        pixels = rng.random((height * width, features), np.float32)
        rows.append({"input_ids": ids, "mm_token_type_ids": [int(one == IMAGE) for one in ids]})
        rows[-1] |= {"pixel_values": pixels, "image_grid_thw": [[1, int(height), int(width)]]}
    return rows


def test_the_batch(race):
    rows = rows_with(1176)
    collator = fc.DataCollatorForVisionLanguage(
        TOKENIZER, config=config_of("Qwen2_5_VL"), layout=fc.Packed()
    )
    pixels = [row["pixel_values"] for row in rows]
    kept = np.concatenate(pixels)
    np.testing.assert_array_equal(collator(rows).pixel_values, kept)
    contenders = {"fastcollate": partial(collator, rows)}
    contenders["np.concatenate of the pixels"] = partial(np.concatenate, pixels)
    contenders["the same into kept memory"] = partial(np.concatenate, pixels, out=kept)
    race(
        f"Qwen2.5-VL, 16 rows, packed, {kept.nbytes / 1e6:.0f} MB of pixels",
        contenders,
        {"np.concatenate of the pixels": 0.9},
    )


def test_positions(race):
    rows, config = rows_with(1), config_of("Qwen2_5_VL")
    collator = fc.DataCollatorForVisionLanguage(TOKENIZER, config=config, layout=fc.Packed())
    padded = fc.DataCollatorForVisionLanguage(TOKENIZER, config=config)(rows)
    theirs = partial(model_of("Qwen2_5_VL").model.get_rope_index, **padded)
    options = collator._pad_options()._replace(has_media=True)
    placed, vision = _native.place(rows, options, "pt", _TASK), Vision.of(TOKENIZER, config)

    def ours():
        add_boundaries(placed, collator.layout, "pt")
        vision.add_positions(placed)
        return torch.from_numpy(placed.columns["position_ids"])

    assert torch.equal(ours()[1:, 0], theirs()[0][:, padded.attention_mask > 0])
    contenders = {"fastcollate": ours, "get_rope_index": theirs}
    contenders["our whole batch, without pixels"] = partial(collator, rows)
    race("Qwen2.5-VL's positions, 16 rows", contenders, {"get_rope_index": 20})
