"""Tiny vision-language models, and rows with the columns that their processors give."""

from types import SimpleNamespace

import numpy as np

IMAGE, VIDEO, START, END = 90, 91, 92, 93
TOKENIZER = SimpleNamespace(pad_token_id=0, eos_token_id=1)
FAMILIES = ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Llava", "Gemma3", "Idefics3")
QWENS = FAMILIES[:3]

_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": 100, "num_hidden_layers": 2, "num_key_value_heads": 2}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1, "head_dim": 16}
_TEXT |= {"use_cache": False, "initializer_range": 0.2}
_VISION = _SIZES | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 2}


def config_of(family):
    import transformers

    options = {"text_config": dict(_TEXT), "vision_config": dict(_VISION)}
    if family in QWENS:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        options["text_config"]["rope_parameters"] = rope
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
        options["vision_config"] = (
            vision
            | {
                "Qwen2VL": {"embed_dim": 32},
                "Qwen2_5_VL": {"out_hidden_size": 32, "intermediate_size": 32, "window_size": 8},
                "Qwen3VL": {
                    "out_hidden_size": 32,
                    "intermediate_size": 32,
                    "deepstack_visual_indexes": [0],
                },
            }[family]
        )
        options |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
        options |= {"vision_start_token_id": START, "vision_end_token_id": END}
    elif family == "Idefics3":
        options |= {
            "image_token_id": IMAGE,
            "scale_factor": 2,
            "pad_token_id": 0,
            "use_cache": False,
        }
    else:
        options["image_token_index"] = IMAGE
        options |= {"mm_tokens_per_image": 4} if family == "Gemma3" else {}
    return getattr(transformers, f"{family}Config")(**options)


def model_of(family):
    import transformers

    transformers.set_seed(0)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config_of(family))
    if family == "Gemma3":  # It starts at zero, which would hide the images.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model


def row_of(family, rng, images, videos=0):
    """As a processor gives it for one text, with the leading axes."""

    def text():
        return rng.integers(3, IMAGE, rng.integers(2, 6)).tolist()

    def pixels(*shape):
        return rng.normal(size=shape).astype(np.float32)

    ids, row = text(), {}
    if family in QWENS:
        for kind, token, count in (("image", IMAGE, images), ("video", VIDEO, videos)):
            grids = [
                [1 + 2 * (kind == "video"), *(2 * rng.integers(1, 4, 2))] for _ in range(count)
            ]
            for frames, height, width in grids:
                runs = frames if family == "Qwen3VL" else 1
                for _ in range(runs):
                    ids += [START, *[token] * (frames * height * width // 4 // runs), END, *text()]
            if count:
                name = "pixel_values" + "_videos" * (kind == "video")
                row[name] = pixels(np.prod(grids, 1).sum(), 24)
                row[f"{kind}_grid_thw"] = np.array(grids)
        if videos and family == "Qwen2_5_VL":
            row["second_per_grid_ts"] = rng.uniform(0.3, 2, videos).astype(np.float32)
        row["mm_token_type_ids"] = np.array([[{IMAGE: 1, VIDEO: 2}.get(one, 0) for one in ids]])
    else:
        for _ in range(images):
            ids += [START, *[IMAGE] * (16 if family == "Llava" else 4), END, *text()]
        if images and family == "Idefics3":
            row["pixel_values"] = pixels(1, images, 3, 8, 8)
            row["pixel_attention_mask"] = np.ones((1, images, 8, 8), np.int64)
        elif images:
            row["pixel_values"] = pixels(images, 3, 8, 8)
        if family == "Gemma3":
            row["token_type_ids"] = (np.array([ids]) == IMAGE).astype(np.int64)
    return {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64), **row}


def rows_of(family, seed=0):
    """No image, one, a video where the family has them, and several."""
    rng = np.random.default_rng(seed)
    return [row_of(family, rng, *counts) for counts in ((0,), (1,), (0, 1), (2, 2), (1,))]


def as_stored(row):
    """Without the leading axis of the text, as lists."""
    is_text = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    return {name: (cell[0] if name in is_text else cell).tolist() for name, cell in row.items()}
