"""transformers' real processors, built from their parts, and rows that they make."""

import inspect
import re
from functools import cache

import numpy as np
import tokenizers
import transformers
from PIL import Image
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)

_WORDS = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    *["a", "cat", "and", "dog", "differ", "just", "some", "text"],
]
# What a processor looks for in a text, where that is not its `image_token`.
_MARKERS = {"gemma3": "boi_token", "llama4": "fake_image_token"}
_PINPOINTS = {"image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]}
_SQUARE = {"size": {"height": 8, "width": 8}}
_CLIP = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
_PIXTRAL = {"size": {"longest_edge": 12}, "patch_size": 2}
_TILES = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
_QWEN = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 128}}
_LLAVA = {"patch_size": 2, "vision_feature_select_strategy": "default"}
_LLAVA |= {"num_additional_image_tokens": 1}
# The options of the image processor, and those of the processor.
_OPTIONS = {
    "gemma3": (_SQUARE, {"image_seq_length": 4}),
    "gemma3n": (_SQUARE, {"image_seq_length": 4}),
    "gemma4": ({"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2}, {}),
    "idefics3": (_TILES, {"image_seq_len": 4}),
    "mistral3": (_PIXTRAL, {"patch_size": 2, "spatial_merge_size": 2}),
    "internvl": (_SQUARE | {"max_patches": 2}, {"image_seq_length": 4}),
    "llava": (_CLIP, _LLAVA),
    "llava_next": (_CLIP | _PINPOINTS, _LLAVA),
    "llava_onevision": (_SQUARE | _PINPOINTS, {"num_image_tokens": 16}),
    "mllama": (_SQUARE | {"max_image_tiles": 2}, {}),
    "qwen3_vl_moe": (_QWEN, {}),
    "paligemma": (_SQUARE | {"image_seq_length": 16}, {}),
    "pixtral": (_PIXTRAL, {"patch_size": 2}),
    "llava_next_video": (_CLIP | _PINPOINTS, _LLAVA),
    "video_llava": (_CLIP, _LLAVA),
}


def _tokenizer(source, side):
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    # The processor's source names the special tokens that it needs, and spells others.
    names = re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source)
    names = sorted(name for name in names if not re.match("(add|pad|eos|bos|unk)_", name))
    named = {name: f"<{name.removesuffix('_token')}>" for name in names}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=named,
        padding_side=side,
        **{f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")},
    )
    spelt = re.findall(r"<[\w|/-]+>|\[IMG\w*\]", source)
    tokenizer.add_tokens(sorted(set(spelt)), special_tokens=True)
    return tokenizer


@cache
def processor_of(family, side="right"):
    of_images, options = _OPTIONS.get(family, ({}, {}))
    family = family.removesuffix("_moe")
    kind = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[family])
    images, *_ = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[family].values()
    parts = {
        "tokenizer": _tokenizer(inspect.getsource(inspect.getmodule(kind)), side),
        "image_processor": getattr(transformers, images)(**of_images),
    }
    if "video_processor" in kind.get_attributes():
        videos, *_ = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES[family].values()
        parts["video_processor"] = getattr(transformers, videos)(**of_images)
    if "feature_extractor" in kind.get_attributes():
        audio = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES[family]
        parts["feature_extractor"] = getattr(transformers, audio)()
    return kind(**parts, **options)


def examples_of(family, counts):
    """Texts, and for each so many images of different shapes."""
    processor, rng = processor_of(family), np.random.default_rng(0)
    marker = str(getattr(processor, _MARKERS.get(family, "image_token")))
    sizes = iter([(64, 96), (96, 32), (64, 64), (32, 128)] * len(counts))
    texts = [f"{f'{marker} a cat ' * n}just {'and dog ' * at}" for at, n in enumerate(counts)]
    images = [
        [Image.fromarray(rng.integers(0, 255, (*next(sizes), 3), np.uint8)) for _ in range(count)]
        for count in counts
    ]
    return texts, images


def rows_of(family, counts):
    return [
        processor_of(family)(text=[text], images=[own] if own else None, return_tensors="pt")
        for text, own in zip(*examples_of(family, counts), strict=True)
    ]


def batch_of(family, counts, side="right"):
    """The processor's own batch."""
    texts, images = examples_of(family, counts)
    options = {"padding": True, "padding_side": side, "return_tensors": "pt"}
    return processor_of(family, side)(text=texts, images=images, **options)


_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.2}


def _config_of(family, **text_changes):
    processor = processor_of(family)
    text = _SIZES | {"vocab_size": len(processor.tokenizer), "num_key_value_heads": 2}
    text |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "head_dim": 16}
    text |= {"use_cache": False} | text_changes
    vision = _SIZES | {"image_size": 8, "patch_size": 2}
    options = {"image_token_id": processor.image_token_id}
    if family == "gemma4":
        text |= {"vocab_size_per_layer_input": text["vocab_size"], "global_head_dim": 16}
        text |= {"layer_types": ["sliding_attention", "full_attention"]}
        text |= {"hidden_size_per_layer_input": 4}
        vision |= {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
        options |= {"video_token_id": processor.video_token_id}
        options |= {"audio_token_id": processor.audio_token_id}
    elif family == "mllama":
        text |= {"cross_attention_layers": [1]}
        vision |= {"attention_heads": 2, "num_global_layers": 1, "max_num_tiles": 2}
        vision |= {"intermediate_layers_indices": [0], "vision_output_dim": 64}
        vision |= {"supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]}
    elif family in ("llava_next", "llava_onevision"):
        options |= _PINPOINTS
    elif family in ("pixtral", "mistral3"):
        vision |= {"model_type": "pixtral", "image_size": 12, "head_dim": 16}
        options |= {"vision_feature_layer": -1}
        options |= {"vision_feature_select_strategy": "full"} if family == "pixtral" else {}
    elif family == "qwen3_vl_moe":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        text |= {"rope_parameters": rope, "num_experts": 2, "num_experts_per_tok": 1}
        text |= {"moe_intermediate_size": 16}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        vision |= {"deepstack_visual_indexes": [0]}
    kind = "llava" if family == "pixtral" else family
    return transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, **options
    )


def model_of(family, **text_changes):
    transformers.set_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(_config_of(family, **text_changes))
    for name, weight in model.named_parameters():
        if name.endswith("_gate"):  # Mllama's start at zero, which would hide the images.
            weight.data.fill_(1)
    return model.eval()
