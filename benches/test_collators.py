"""The drop-in collators beside transformers', and beside padding by hand."""

from functools import partial

import numpy as np
import pytest
import transformers

import fastcollate
import peers
import workloads

PT = 'transformers "pt"'


def collators(name, *args, **options):
    ours, theirs = getattr(fastcollate, name), getattr(transformers, name)
    return {
        "fastcollate": ours(*args, **options),
        PT: theirs(*args, **options),
        'transformers "np"': theirs(*args, **options, return_tensors="np"),
    }


def padders():
    return collators("DataCollatorWithPadding", workloads.tokenizer()) | {
        "pad_sequence": peers.by_pad_sequence,
        "NumPy, by mask": peers.numpy_by_mask,
        "NumPy, by row": peers.numpy_by_row,
    }


def agreeing(contenders, rows):
    """The contenders as calls on `rows`, once each has given transformers' batch."""
    expected = contenders[PT](rows)
    for collate in contenders.values():
        batch = collate(rows)
        assert list(batch) == list(expected)
        assert all(np.array_equal(batch[name], expected[name]) for name in expected)
    return {name: partial(collate, rows) for name, collate in contenders.items()}


@pytest.mark.parametrize(
    ("size", "targets"),
    [
        ("short", {PT: 50}),
        ("medium", {PT: 100, "NumPy, by mask": 8, "NumPy, by row": 8}),
        ("long", {PT: 100}),
    ],
)
def test_padding_lists(race, size, targets):
    race(f"padding, {size}", agreeing(padders(), workloads.rows(size)), targets)


def test_padding_arrays(race):
    rows = workloads.as_arrays(workloads.rows("medium"))
    race("padding, medium, from int64 arrays", agreeing(padders(), rows), {PT: 200})


def test_padding_tensors(race):
    rows = workloads.as_tensors(workloads.rows("medium"))
    contenders = {
        name: call
        for name, call in padders().items()
        if name in ("fastcollate", PT, "pad_sequence")
    }
    race("padding, medium, from tensors", agreeing(contenders, rows))


def test_padding_real_text(race):
    race("padding, medium, real text", agreeing(padders(), workloads.text_rows()))


def test_padding_rows_that_are_not_in_the_cache(race):
    """About 400 MB of Python objects, each row read once in a shuffled epoch."""
    epoch = workloads.batches(workloads.rows("medium", count=400 * 64), 64)
    contenders = padders()
    agreeing(contenders, epoch[0])

    def run(collate):
        for rows in epoch:
            collate(rows)

    calls = {name: partial(run, contenders[name]) for name in ("fastcollate", PT, "NumPy, by mask")}
    race("padding, medium, out of cache", calls, per=len(epoch), rounds=3)


def test_causal_lm(race):
    contenders = collators("DataCollatorForLanguageModeling", workloads.tokenizer(), mlm=False)
    race("causal LM, medium", agreeing(contenders, workloads.rows("medium")), {PT: 100})


def test_masked_lm(race):
    rows = workloads.rows("medium")
    contenders = collators("DataCollatorForLanguageModeling", workloads.tokenizer())
    ids = peers.numpy_by_mask(rows)["input_ids"].numpy()
    for collate in contenders.values():
        batch = collate(rows)
        labels = np.asarray(batch["labels"])
        assert np.array_equal(np.where(labels == -100, batch["input_ids"], labels), ids)
        assert (labels != -100).sum() / (ids > 102).sum() == pytest.approx(0.15, abs=0.015)
    calls = {name: partial(collate, rows) for name, collate in contenders.items()}
    race("masked LM, medium", calls, {PT: 100})


def test_flattening(race):
    contenders = collators("DataCollatorWithFlattening", return_flash_attn_kwargs=True)
    race("flattening, medium", agreeing(contenders, workloads.rows("medium")), {PT: 50})
