"""`Loader.to_tf_dataset`."""

from types import SimpleNamespace

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import Loader

tf = pytest.importorskip("tensorflow")

TOKENIZER = SimpleNamespace(pad_token_id=0)
# The first batches have one width, and only a later one shows that it varies.
ROWS = [{"input_ids": [7] * (3 if n < 24 else n), "label": n % 2, "id": f"é{n}"} for n in range(30)]


def shapes(dataset):
    return {name: spec.shape.as_list() for name, spec in dataset.element_spec.items()}


@pytest.mark.parametrize("return_tensors", ["pt", "tf", "np"])
def test_every_epoch_has_the_loaders_batches(return_tensors):
    def make(framework):
        collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors=framework)
        return Loader(ROWS, collator, max_tokens=60, shuffle=True)

    dataset, expected = make(return_tensors).to_tf_dataset(), make("np")
    assert len(dataset) == len(expected)
    for _ in range(2):
        for batch, wanted in zip(dataset.as_numpy_iterator(), expected, strict=True):
            assert [text.decode() for text in batch.pop("id")] == wanted.pop("id")
            assert all(np.array_equal(batch[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize(
    ("padding", "drop_last", "shape"),
    [
        ({}, False, [None, None]),
        ({}, True, [4, None]),
        ({"pad_to_buckets": (3, 32)}, False, [None, None]),
        ({"padding": "max_length", "max_length": 30, "pad_to_multiple_of": 8}, True, [4, 32]),
    ],
)
def test_a_size_is_in_the_signature_only_if_the_settings_fix_it(padding, drop_last, shape):
    collator = fc.DataCollatorWithPadding(TOKENIZER, **padding)
    dataset = Loader(ROWS, collator, batch_size=4, drop_last=drop_last).to_tf_dataset()
    rows = shape[:1]
    assert shapes(dataset) == {
        "input_ids": shape,
        "id": rows,
        "attention_mask": shape,
        "labels": rows,
    }
    assert len(list(dataset)) == (7 if drop_last else 8)


def test_keras_trains_on_it_for_several_epochs():
    rows = [{"x": [n / 10, 1.0], "label": n / 5} for n in range(10)]
    loader = Loader(rows, fc.default_data_collator, batch_size=4, shuffle=True)
    dataset = loader.to_tf_dataset()
    assert shapes(dataset) == {"labels": [None], "x": [None, 2]}
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(tf.keras.optimizers.SGD(0.1), "mse")
    pairs = dataset.map(lambda batch: (batch["x"], batch["labels"]))
    losses = model.fit(pairs, epochs=3, verbose=0, shuffle=False).history["loss"]
    assert losses[2] < losses[0]
    assert int(model.optimizer.iterations.numpy()) == 9


def test_a_resumed_loader_gives_the_rest_and_then_whole_epochs():
    collator = fc.DataCollatorWithFlattening("tf", return_flash_attn_kwargs=True)
    loader, resumed = (Loader(ROWS, collator, pack=64) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    dataset = resumed.to_tf_dataset()
    assert [len(list(dataset)), len(list(dataset))] == [len(loader) - 1, len(loader)]


def test_a_value_is_never_cast_to_fit_the_signature():
    dataset = Loader([{"label": 1}, {"label": 0.5}], fc.default_data_collator, batch_size=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="give it one type"):
        list(dataset.to_tf_dataset())


def test_a_column_of_objects_is_named():
    loader = Loader(
        [{"input_ids": [7], "meta": {}}], fc.DataCollatorWithPadding(TOKENIZER), batch_size=1
    )
    with pytest.raises(ValueError, match="column 'meta'"):
        loader.to_tf_dataset()
