"""Masks a small batch of real text, then races transformers over all of it. Needs no torch."""

import time
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import transformers

import fastcollate

BATCH_SIZE = 64

tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def show_masking() -> None:
    texts = ["Assignment statements are used to bind names to values.", "Lists are mutable."]
    collator = fastcollate.DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=0.3, return_tensors="np", seed=0
    )
    batch = collator([tokenizer(text) for text in texts])
    print(fastcollate.show(batch, tokenizer))


def seconds_per_epoch(collator: Any, batches: list[list[Any]]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for rows in batches:
            collator(rows)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def unmasked(batch: Any) -> dict[str, Any]:
    """Masks are random, so masked batches are compared with their targets put back."""
    labels = batch["labels"]
    return {**batch, "input_ids": np.where(labels == -100, batch["input_ids"], labels), "labels": 0}


def race(title: str, name: str, batches: list[list[Any]], **options: Any) -> None:
    ours, theirs = (
        getattr(library, name)(tokenizer, return_tensors="np", **options)
        for library in (fastcollate, transformers)
    )
    view = unmasked if options.get("mlm") else dict
    for rows in batches:
        np.testing.assert_equal(view(ours(rows)), view(theirs(rows)))
    fast, slow = seconds_per_epoch(ours, batches), seconds_per_epoch(theirs, batches)
    agreement = "equal but for the masks" if view is unmasked else "equal"
    print(
        f"  {title:10} {slow * 1e3:9.2f} ms {fast * 1e3:9.2f} ms {slow / fast:6.0f}×   {agreement}"
    )


show_masking()
words = " ".join(topics.values()).split()
cuts = np.cumsum(np.random.default_rng(0).integers(45, 350, len(words) // 45))
texts = [" ".join(part) for part in np.split(np.array(words), cuts[cuts < len(words)])]
rows = [dict(tokenizer(text, truncation=True)) for text in texts]
batches = [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
tokens = sum(len(row["input_ids"]) for row in rows)
print(f"\nPython's documentation: {len(rows)} rows, {tokens:,} tokens, {len(batches)} batches")
print(f"  {'':10} {'transformers':>12} {'fastcollate':>12} {'ratio':>7}   batches")
race("padding", "DataCollatorWithPadding", batches)
race("causal LM", "DataCollatorForLanguageModeling", batches, mlm=False)
race("masked LM", "DataCollatorForLanguageModeling", batches, mlm=True)
print('\nThe baseline is transformers with return_tensors="np", which is several times faster than')
print('its default, "pt". `make bench` measures both.')
