"""Batches with images give a model the loss that it has for each row alone."""

import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import fastcollate as fc
from vision import (
    FAMILIES,
    IMAGE,
    QWENS,
    TOKENIZER,
    VIDEO,
    as_stored,
    config_of,
    model_of,
    row_of,
    rows_of,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")

LAYOUTS = {"padded": None, "one line": fc.Packed(), "lines": fc.Packed(capacity=200)}
PACKABLE = [family for family in FAMILIES if family != "Gemma3"]
ALLOWED = [("Gemma3", "padded"), *((family, layout) for family in PACKABLE for layout in LAYOUTS)]


def collator_of(family, layout=None, **options):
    return fc.DataCollatorForVisionLanguage(
        TOKENIZER, config=config_of(family), layout=layout, **options
    )


def loss_alone(model, rows):
    total = count = 0
    for row in rows:
        inputs = {name: torch.as_tensor(cell) for name, cell in row.items()}
        ids = inputs["input_ids"]
        labels = ids.masked_fill((ids == IMAGE) | (ids == VIDEO), -100)
        labelled = (labels[:, 1:] != -100).sum()
        total, count = total + model(**inputs, labels=labels).loss * labelled, count + labelled
    return (total / count).item()


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize(("family", "layout"), ALLOWED)
def test_the_loss_is_that_of_the_rows_alone_and_trains_the_vision_tower(family, layout):
    model, rows = model_of(family), rows_of(family)
    loss = model(**collator_of(family, LAYOUTS[layout])(rows)).loss
    assert loss.item() == pytest.approx(loss_alone(model, rows), rel=1e-5)
    patches = next(part for name, part in model.named_parameters() if "patch_embed" in name)
    before = patches.detach().clone()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not torch.equal(patches, before)


@pytest.mark.parametrize("family", QWENS)
def test_positions_are_those_of_get_rope_index(family):
    model = model_of(family).model
    for seed in range(10):
        rows = rows_of(family, seed)
        found = collator_of(family, fc.Packed())(rows).position_ids
        alone = ({name: torch.as_tensor(cell) for name, cell in row.items()} for row in rows)
        assert torch.equal(
            found[1:], torch.cat([model.get_rope_index(**row)[0] for row in alone], 2)
        )
        assert found[0, 0].tolist() == [at for row in rows for at in range(row["input_ids"].size)]


def without_first_axis(row):
    return {name: cell[0] if len(cell) == 1 else cell for name, cell in row.items()}


def table_of(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return datasets.Dataset.from_list([names | as_stored(row) for row in rows])


FORMS = {
    "lists": lambda rows: list(map(as_stored, rows)),
    "tensors": lambda rows: [{k: torch.as_tensor(v) for k, v in row.items()} for row in rows],
    "no leading axis": lambda rows: list(map(without_first_axis, rows)),
    "strided": lambda rows: [{k: np.asfortranarray(v) for k, v in row.items()} for row in rows],
    "text without types": lambda rows: [{k: rows[0][k] for k in list(rows[0])[:2]}, *rows[1:]],
    "a dataset's rows": lambda rows: table_of(rows).to_list(),
    "a formatted dataset's": lambda rows: list(table_of(rows).with_format("torch")),
    "Arrow": lambda rows: table_of(rows).data.table,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_rows_in_any_form_give_the_same_batch(family, form):
    for layout in (None, fc.Packed())[: 1 + (family in PACKABLE)]:
        collator, rows = collator_of(family, layout), rows_of(family)
        assert_equal(collator(FORMS[form](rows)), collator(rows))


@pytest.mark.parametrize(("family", "layout"), ALLOWED)
def test_packs_carry_their_images(family, layout):
    model, rows = model_of(family), rows_of(family)
    packs = fc.pack_dataset(table_of(rows), 200)
    assert len(packs) < len(rows)
    for given in (packs.to_list(), packs.data.table):
        loss = model(**collator_of(family, LAYOUTS[layout])(given)).loss
        assert loss.item() == pytest.approx(loss_alone(model, rows), rel=1e-5)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packing_refuses_to_cut_a_row_with_images(strategy):
    table = table_of(rows_of("Llava"))
    with pytest.raises(fc.RowError, match='"bfd", and leave out rows longer than 30') as raised:
        fc.pack_dataset(table, 30, strategy=strategy)
    assert raised.value.column == "pixel_values"
    assert len(fc.pack_dataset(table.filter(lambda row: len(row["input_ids"]) <= 30), 30)) > 0


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_truncated_row_is_refused(family, has_config):
    rows = list(map(as_stored, rows_of(family)))
    cut = rows[4]["input_ids"].index(IMAGE) + rows[4]["input_ids"].count(IMAGE) - 1
    is_text = [name for name in rows[4] if name.endswith(("_ids", "attention_mask"))]
    rows[4] |= {name: rows[4][name][:cut] for name in is_text if not name.startswith("pixel")}
    tokenizer = SimpleNamespace(**vars(TOKENIZER), image_token_id=IMAGE, video_token_id=VIDEO)
    collator = fc.DataCollatorForVisionLanguage(
        tokenizer, config=config_of(family) if has_config else None
    )
    with pytest.raises(fc.RowError, match="image tokens, but its pixel_values need") as raised:
        collator(rows)
    assert raised.value.row == 4
    assert len(collator(rows[:4]).input_ids) == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_image_tokens_without_an_image_are_refused(family):
    rows = rows_of(family)[:2]
    rows[1] = {
        name: cell for name, cell in rows[1].items() if not name.startswith(("pixel", "image"))
    }
    with pytest.raises(fc.RowError, match=r"row 1.* image tokens, but it has no pixel_values"):
        collator_of(family)(rows)


def test_the_rows_own_labels_are_kept_and_a_loss_mask_applies():
    rows = [as_stored(row) for row in rows_of("Llava")[:2]]
    collator = collator_of("Llava", return_tensors="np")
    labelled = [row | {"labels": [-100, *[7] * (len(row["input_ids"]) - 1)]} for row in rows]
    assert collator(labelled).labels[1].tolist() == labelled[1]["labels"]
    masked = [row | {"completion_mask": [0] * (len(row["input_ids"]) - 1) + [1]} for row in rows]
    with pytest.raises(fc.RowError, match="loss_mask='completion_mask'"):
        collator(masked)
    collator.loss_mask = "completion_mask"
    labels = collator(masked).labels
    assert labels[labels != -100].tolist() == [row["input_ids"][-1] for row in rows]


def test_what_takes_a_config_asks_for_it():
    with pytest.raises(ValueError, match=r"no image token .* pass config=model\.config"):
        fc.DataCollatorForVisionLanguage(TOKENIZER)(rows_of("Llava"))
    tokenizer = SimpleNamespace(**vars(TOKENIZER), image_token_id=IMAGE, video_token_id=VIDEO)
    collator = fc.DataCollatorForVisionLanguage(tokenizer, layout=fc.Packed())
    with pytest.raises(ValueError, match=r"height and width; pass config=model\.config"):
        collator(rows_of("Qwen3VL"))
    collator.config = config_of("Qwen3VL")
    assert pickle.loads(pickle.dumps(collator))(rows_of("Qwen3VL")).position_ids.shape[:2] == (4, 1)
    collator.config.model_type = "other"
    with pytest.raises(
        ValueError, match="unsupported for the positions of other; leave out layout="
    ):
        collator(rows_of("Qwen3VL"))


def test_gemma_is_not_packed():
    with pytest.raises(ValueError, match="packs are unsupported; leave out layout="):
        collator_of("Gemma3", fc.Packed())(rows_of("Gemma3"))
    with pytest.raises(fc.BatchWarning, match="pad with DataCollatorForVisionLanguage"):
        fc.DataCollatorWithFlattening()(rows_of("Gemma3"))


def test_images_of_other_sizes_are_padded_only_where_the_model_is_told():
    small, large = np.ones((1, 3, 2, 4), np.float32), np.full((3, 4, 2), 2, np.float32)
    rows = [{"input_ids": [IMAGE], "pixel_values": image} for image in (small, large)]
    collator = collator_of("Llava", return_tensors="np")
    with pytest.raises(fc.RowError, match=r"row 1.*process all rows alike"):
        collator(rows)
    batch = collator([row | {"image_sizes": row["pixel_values"].shape[-2:]} for row in rows])
    expected = np.zeros((2, 3, 4, 4), np.float32)
    expected[0, :, :2], expected[1, :, :, :2] = 1, 2
    np.testing.assert_array_equal(batch.pixel_values, expected, strict=True)
    assert batch.image_sizes.tolist() == [[2, 4], [4, 2]]


def processor_of(family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "openai-community/gpt2", pad_token="<pad>"
    )
    if family == "Idefics3":
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 16}, max_image_size={"longest_edge": 8}
        )
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    tokenizer.add_tokens("<image>", special_tokens=True)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    return transformers.LlavaProcessor(
        images, tokenizer, 2, "default", num_additional_image_tokens=1
    )


@pytest.mark.parametrize("family", ["Llava", "Idefics3"])
def test_rows_of_a_real_processor_give_its_own_batch(family):
    from PIL import Image

    processor = processor_of(family)
    texts = ["<image> a cat", "just text", "<image> and <image> differ"]
    sizes = [[(20, 9)], [], [(9, 9), (12, 30)]]
    images = [[Image.new("RGB", size, (9 * size[0], 90, 30)) for size in row] for row in sizes]
    rows = [
        processor(text=text, images=own or None, return_tensors="pt")
        for text, own in zip(texts, images, strict=True)
    ]
    batch = fc.DataCollatorForVisionLanguage(processor)(rows)
    is_text = (batch.input_ids != processor.image_token_id) & (batch.attention_mask > 0)
    assert torch.equal(batch.pop("labels") != -100, is_text)
    assert_equal(batch, processor(text=texts, images=images, padding=True, return_tensors="pt"))
    cut = rows[0].input_ids[0].tolist().index(processor.image_token_id) + 1
    rows[0] = {name: cell[:, :cut] if cell.ndim == 2 else cell for name, cell in rows[0].items()}
    with pytest.raises(fc.RowError, match="image tokens"):
        fc.DataCollatorForVisionLanguage(processor)(rows[:1])


def labelled(rows):
    hidden = (IMAGE, VIDEO)
    return [
        row | {"labels": np.where(np.isin(row["input_ids"], hidden), -100, row["input_ids"])}
        for row in rows
    ]


@pytest.mark.parametrize("family", PACKABLE[3:])
def test_flattening_keeps_the_images(family):
    model, rows = model_of(family), rows_of(family)
    loss = model(**fc.DataCollatorWithFlattening()(labelled(rows))).loss
    assert loss.item() == pytest.approx(loss_alone(model, rows), rel=1e-5)
    with pytest.raises(fc.BatchWarning, match="image tokens get some; add labels"):
        fc.DataCollatorWithFlattening()(rows)


def test_flattening_says_that_it_lacks_qwens_positions():
    with pytest.raises(fc.BatchWarning, match="use DataCollatorForVisionLanguage"):
        fc.DataCollatorWithFlattening()(labelled(rows_of("Qwen3VL")))


@pytest.mark.parametrize("family", PACKABLE)
def test_check_packing_passes_our_batches_and_notices_lost_images(family):
    model, rows = model_of(family), list(map(as_stored, rows_of(family)))
    report = fc.check_packing(model, collator_of(family, fc.Packed()), rows=rows)
    assert report, report
    report = fc.check_packing(model, transformers.DataCollatorWithFlattening(), rows=rows)
    assert "pixel_values" in report.advice[-1]
    assert "batch lacks. Use DataCollatorForVisionLanguage" in report.advice[-1]


def test_check_packing_notices_lost_token_types():
    from trainers import model

    bert, options = model("BertForMaskedLM"), {"block_mask": "bidirectional"}
    rows = [
        {"input_ids": [7, 8, 9], "token_type_ids": [0, 1, 1]},
        {"input_ids": [5, 6], "token_type_ids": [0, 1]},
    ]
    with pytest.warns(fc.BatchWarning):
        report = fc.check_packing(bert, fc.DataCollatorWithFlattening(**options), rows=rows)
    assert "keep_columns=['token_type_ids']" in str(report)
    kept = fc.DataCollatorWithFlattening(keep_columns=["token_type_ids"], **options)
    assert fc.check_packing(bert, kept, rows=rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "attached", [{"compact": "split"}, {"max_tokens": 2000}, {"pack": 600}], ids=str
)
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_an_attached_trainer_takes_the_step_of_a_plain_one(family, attached, tmp_path):
    from trainers import DESCENT, build, weights

    def trained(attach):
        options = DESCENT | {"per_device_train_batch_size": 5, "learning_rate": 0.1}
        data = table_of(rows_of(family))
        trainer = build(tmp_path, model_of(family), collator_of(family), data, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "without flash attention")
            assert attach(trainer).train().global_step == 1
        return weights(trainer)

    if "pack" in attached and family not in PACKABLE:
        with pytest.raises(ValueError, match="leave out layout= and pack="):
            trained(lambda trainer: fc.attach(trainer, **attached))
        attached = {}
    found = trained(lambda trainer: fc.attach(trainer, **attached))
    assert found == pytest.approx(trained(lambda trainer: trainer), abs=2e-5)


def test_seeded_mixes_of_rows_keep_each_image_with_its_row():
    rng = np.random.default_rng(0)
    for _ in range(40):
        family = rng.choice(FAMILIES[2:])
        rows = [row_of(family, rng, rng.integers(3)) for _ in range(rng.integers(1, 6))]
        batch = collator_of(family, return_tensors="np")(rows)
        given = [row["pixel_values"].ravel() for row in rows if "pixel_values" in row]
        found = batch.get("pixel_values", np.zeros(0))
        np.testing.assert_array_equal(found[found != 0], np.concatenate([[], *given]))
