"""Rows of transformers' real processors give the processor's own batch, and their own logits."""

import numpy as np
import pytest

import fastcollate as fc

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5")
datasets = pytest.importorskip("datasets")
processors = pytest.importorskip("processors")
pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")

PACKED = ["internvl", "llava_next", "llava_onevision", "mistral3", "pixtral", "qwen3_vl_moe"]
WITH_MODELS = [*PACKED, "gemma4", "mllama"]
OTHERS = """aria aya_vision deepseek_ocr2 deepseek_vl_hybrid gemma3 gemma3n gemma4_unified glm4v
    granite_docling idefics2 idefics3 kimi_k25 lfm2_vl llava minicpmv4_6 molmo2 molmo3 ovis2
    qwen2_5_vl qwen2_vl step3p7 video_llama_3 video_llava""".split()  # noqa: SIM905
BLOCKS = {"use_bidirectional_attention": "vision"}


def collator_of(family, side="right", **options):
    return fc.DataCollatorForVisionLanguage(processors.processor_of(family, side), **options)


def counts_of(family):
    """How many images each row has. Mllama's rows of text have a test of their own."""
    return [1, 3, 2] if family == "mllama" else [1, 0, 2]


def assert_equal(batch, expected):
    found = {name: column for name, column in batch.items() if name != "labels"}
    torch.testing.assert_close(found, dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "side"), [(one, "right") for one in WITH_MODELS + OTHERS] + [("mllama", "left")]
)
def test_the_batch_is_the_processors_own(family, side):
    rows = processors.rows_of(family, counts_of(family))
    expected = processors.batch_of(family, counts_of(family), side)
    assert_equal(collator_of(family, side)(rows), expected)


@pytest.mark.parametrize("family", WITH_MODELS)
def test_rows_that_a_dataset_stored_give_the_same_batch(family):
    rows = processors.rows_of(family, counts_of(family))
    names = dict.fromkeys(name for row in rows for name in row)
    stored = [names | {name: cell.tolist() for name, cell in row.items()} for row in rows]
    table, collator = datasets.Dataset.from_list(stored), collator_of(family)
    for given in (stored, table.data.table):
        torch.testing.assert_close(dict(collator(given)), dict(collator(rows)), check_dtype=False)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "layout", "changes"),
    [(family, None, {}) for family in WITH_MODELS]
    + [(family, fc.Packed(), {}) for family in [*PACKED, "gemma4"]]
    + [("gemma4", None, BLOCKS)],
)
def test_each_row_has_the_logits_that_it_has_alone(family, layout, changes):
    model, rows = (
        processors.model_of(family, **changes),
        processors.rows_of(family, counts_of(family)),
    )
    batch = collator_of(family, config=model.config, layout=layout)(rows)
    del batch["labels"]
    logits = model(**batch).logits
    found = logits[batch.attention_mask > 0] if layout is None else logits[0]
    alone = torch.cat([model(**row).logits[0] for row in rows])
    torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("family", ["gemma4", "mllama"])
def test_a_model_that_masks_its_own_images_is_not_packed(family, has_config):
    config = processors.model_of(family, **BLOCKS).config if has_config else None
    collator, rows = collator_of(family, config=config), processors.rows_of(family, [1, 2])
    collator.layout = fc.Packed()
    with pytest.raises(ValueError, match="packs are unsupported; leave out layout="):
        collator(rows)
    collator.layout = None
    assert len(collator(rows).input_ids) == 2


@pytest.mark.parametrize("counts", [[2, 0, 1], [0, 1]])
def test_mllama_takes_rows_of_text_beside_rows_with_images(counts):
    rows = processors.rows_of("mllama", counts)
    assert_equal(collator_of("mllama")(rows), processors.batch_of("mllama", counts))


@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("pixtral", {"[IMG]", "[IMG_BREAK]", "[IMG_END]"}),
        ("internvl", {"<start_image>", "<context_image>", "<end_image>"}),
        ("gemma4", {"<image>"}),
    ],
)
def test_the_tokens_that_a_processor_lists_for_an_image_get_no_label(family, tokens):
    collator = collator_of(family)
    batch = collator(processors.rows_of(family, [2]))
    hidden = batch.input_ids[batch.labels == -100].tolist()
    assert set(collator.tokenizer.convert_ids_to_tokens(hidden)) == tokens


@pytest.mark.parametrize("family", ["gemma4", "internvl", "mllama"])
def test_a_row_that_lost_an_image_is_refused(family):
    rows = processors.rows_of(family, [1, 2, 2])
    is_text = ("input_ids", "attention_mask", "mm_token_type_ids")
    rows[1] = dict(rows[1]) | {name: rows[0][name] for name in is_text if name in rows[0]}
    rows[1] |= {name: rows[0][name] for name in ["cross_attention_mask"] if name in rows[0]}
    with pytest.raises(fc.RowError, match=r"row 1.* image tokens, but its pixel_values need"):
        collator_of(family)(rows)


@pytest.mark.parametrize("family", ["gemma4", "llava_onevision", "glm4v", "qwen2_vl"])
def test_videos_give_the_processors_own_batch(family):
    processor, rng = processors.processor_of(family), np.random.default_rng(0)
    texts = [f"{processor.video_token} a cat", f"just a dog and {processor.video_token}"]
    videos = [rng.integers(0, 255, (4, 56, 56, 3), np.uint8) for _ in texts]
    options = {"do_sample_frames": False, "return_tensors": "pt"}
    about = {"total_num_frames": 4, "fps": 2, "frames_indices": [0, 1, 2, 3]}
    rows = [
        processor(text=[text], videos=[video], video_metadata=[about], **options)
        for text, video in zip(texts, videos, strict=True)
    ]
    whole = processor(
        text=texts, videos=videos, video_metadata=[about] * 2, padding=True, **options
    )
    assert_equal(collator_of(family)(rows), whole)


@pytest.mark.parametrize("family", ["gemma3n", "gemma4"])
def test_gemmas_audio_is_padded_and_its_tokens_get_no_label(family):
    processor, rng = processors.processor_of(family), np.random.default_rng(0)
    texts = [f"{processor.audio_token} a cat", f"just a dog and {processor.audio_token}"]
    clips = [rng.normal(size=size).astype(np.float32) for size in (4096, 8192)]
    rows = [
        processor(text=[text], audio=[clip], return_tensors="pt")
        for text, clip in zip(texts, clips, strict=True)
    ]
    batch = collator_of(family)(rows)
    assert (batch.labels != processor.audio_token_id).all()
    assert batch.input_features_mask.sum() == sum(row.input_features_mask.sum() for row in rows)
    for features, row in zip(batch.input_features, rows, strict=True):
        assert torch.equal(features[: row.input_features.shape[1]], row.input_features[0])


def test_packing_an_unknown_family_names_the_check_to_run():
    model, rows = processors.model_of("internvl"), processors.rows_of("internvl", [1, 2])
    model.config.model_type = "new_family"
    collator = collator_of("internvl", config=model.config, layout=fc.Packed())
    with pytest.warns(fc.BatchWarning, match=r"new_family models. Run fastcollate.check_packing"):
        collator(rows)
    assert fc.check_packing(model, collator, rows=rows)
