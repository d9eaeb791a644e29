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
# The special tokens that a family's tokenizer names, where its processor asks for them.
_NAMED = {
    "gemma3": "image boi eoi",
    "gemma3n": "image boi eoi audio boa eoa",
    "gemma4": "image boi eoi audio boa eoa",
    "internvl": "start_image end_image context_image video",
    "minicpmv4_6": "image video image_start image_end slice_start slice_end image_id_start "
    "image_id_end",
}
_NAMED |= dict.fromkeys(("aria", "deepseek_ocr2", "deepseek_vl", "deepseek_vl_hybrid"), "image")
_NAMED |= {"lfm2_vl": "image", "granite_docling": "image"}
# What a processor looks for in a text, where that is not its `image_token`.
_MARKERS = {"gemma3": "boi_token", "llama4": "fake_image_token"}
_PINPOINTS = {"image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]}
_SQUARE = {"size": {"height": 8, "width": 8}}
_CLIP = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
_TILES = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
_LLAVA = {"patch_size": 2, "vision_feature_select_strategy": "default"}
_LLAVA |= {"num_additional_image_tokens": 1}
# The options of the image processor, and those of the processor.
_OPTIONS = {
    "gemma3": (_SQUARE, {"image_seq_length": 4}),
    "gemma3n": (_SQUARE, {"image_seq_length": 4}),
    "gemma4": ({"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2}, {}),
    "idefics3": (_TILES, {"image_seq_len": 4}),
    "internvl": (_SQUARE | {"max_patches": 2}, {"image_seq_length": 4}),
    "llava": (_CLIP, _LLAVA),
    "llava_next": (_CLIP | _PINPOINTS, _LLAVA),
    "llava_onevision": (_SQUARE | _PINPOINTS, {"num_image_tokens": 16}),
    "mllama": (_SQUARE | {"max_image_tiles": 2}, {}),
    "paligemma": (_SQUARE | {"image_seq_length": 16}, {}),
    "pixtral": ({"size": {"longest_edge": 12}, "patch_size": 2}, {"patch_size": 2}),
    "smolvlm": (_TILES, {"image_seq_len": 4}),
    "video_llava": (_CLIP, _LLAVA),
}


def _tokenizer(family, source, side):
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    named = {f"{name}_token": f"<{name}>" for name in _NAMED.get(family, "").split()}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=named,
        padding_side=side,
        **{f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")},
    )
    # The processor's source spells the tokens that it takes for granted.
    spelt = re.findall(r'"(<[\w|/-]+>|\[IMG\w*\])"', source)
    tokenizer.add_tokens(sorted(set(spelt)), special_tokens=True)
    return tokenizer


@cache
def processor_of(family, side="right"):
    kind = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[family])
    of_images, options = _OPTIONS.get(family, ({}, {}))
    images = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[family]["torchvision"]
    parts = {
        "tokenizer": _tokenizer(family, inspect.getsource(inspect.getmodule(kind)), side),
        "image_processor": getattr(transformers, images)(**of_images),
    }
    if "video_processor" in kind.get_attributes():
        videos = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES[family]
        videos = videos["torchvision"] if isinstance(videos, dict) else videos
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
    texts = [f"just {f'{marker} a cat ' * n}{'and dog ' * at}" for at, n in enumerate(counts)]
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
