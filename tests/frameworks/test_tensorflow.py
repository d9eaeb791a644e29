import numpy as np
import pytest
import transformers

import fastcollate as fc
from reference import assert_same, sentences
from tiny import TOKENIZER

tf = pytest.importorskip("tensorflow")
datasets = pytest.importorskip("datasets")


def test_buckets_bound_the_traces_of_a_compiled_function():
    seen = []

    @tf.function(jit_compile=True)
    def step(batch):
        seen.append(batch["input_ids"].shape[1])
        return tf.reduce_sum(batch["input_ids"] * batch["attention_mask"])

    collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="tf", pad_to_buckets=(4, 16))
    assert [int(step(collator([[2] * n]))) for n in range(1, 13)] == list(range(2, 26, 2))
    assert seen == [4, 16]


@pytest.mark.parametrize("framework", ["tf", "np"])
def test_keras_fits_a_batch_and_a_stream_of_them(framework):
    import keras

    keras.utils.set_random_seed(0)
    inputs = {
        name: keras.Input((None,), dtype="int32", name=name)
        for name in ("input_ids", "attention_mask")
    }
    vectors = keras.layers.Embedding(10, 2)(inputs["input_ids"] * inputs["attention_mask"])
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(vectors))
    model.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(True))
    batch = fc.DataCollatorWithPadding(TOKENIZER)(
        [{"input_ids": [7, 8], "label": 0}, {"input_ids": [9], "label": 1}], framework
    )
    labels = batch.pop("labels")
    first = model.fit(batch, labels, verbose=0).history["loss"][0]
    stream = ((batch, labels) for _ in range(5))
    assert model.fit(stream, verbose=0, steps_per_epoch=4).history["loss"][0] < first


def task(name, bert):
    """The rows, the collator's name and its arguments."""
    rows = [dict(bert(text)) for text in sentences(8)]
    if name == "images":
        pixels = np.random.default_rng(0).random((8, 3, 4, 4), np.float32)
        return (
            [{"pixel_values": image, "label": n} for n, image in enumerate(pixels)],
            "DefaultDataCollator",
            {},
        )
    options = {"tokenizer": bert}
    if name == "choices":
        rows = [{**bert([text, text[:9]]), "label": 1} for text in sentences(8)]
        return rows, "DataCollatorForMultipleChoice", options
    if name == "causal":
        return rows, "DataCollatorForLanguageModeling", options | {"mlm": False}
    if name == "padding":
        return [row | {"label": 1} for row in rows], "DataCollatorWithPadding", options
    if name == "tagging":
        return (
            [row | {"labels": row["attention_mask"]} for row in rows],
            "DataCollatorForTokenClassification",
            options,
        )
    rows = [row | {"labels": row["input_ids"][::2]} for row in rows]
    return rows, "DataCollatorForSeq2Seq", options | {"pad_to_multiple_of": 128}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["images", "padding", "causal", "tagging", "choices", "seq2seq"])
def test_to_tf_dataset_gives_transformers_batches(bert, name, workers):
    rows, collator, options = task(name, bert)
    data = datasets.Dataset.from_list(rows)
    # For "np", transformers 4.57 has no multiple choice, and turns NumPy's class labels to floats.
    theirs = getattr(transformers, collator)(
        **options, return_tensors="tf" if name in ("choices", "images") else "np"
    )
    ours = getattr(fc, collator)(**options, return_tensors="np")
    batches = list(data.to_tf_dataset(4, collate_fn=ours, num_workers=workers))
    expected = list(data.to_tf_dataset(4, collate_fn=theirs))
    assert len(batches) == 2
    for batch, reference in zip(batches, expected, strict=True):
        assert_same(batch, reference)


def test_to_tf_dataset_masks_at_transformers_rates(bert):
    data = datasets.Dataset.from_list([dict(bert(text)) for text in sentences(400)])

    def rates(library):
        collator = library.DataCollatorForLanguageModeling(bert, return_tensors="np", seed=1)
        (batch,) = data.to_tf_dataset(400, collate_fn=collator)
        real = batch["attention_mask"].numpy() == 1
        return [
            (batch["labels"] != -100).numpy()[real].mean(),
            (batch["input_ids"] == 103).numpy()[real].mean(),
        ]

    assert rates(fc) == pytest.approx(rates(transformers), abs=0.015)
