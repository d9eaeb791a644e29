"""The other objectives, beside transformers where it has them and else beside our own simplest."""

from functools import partial

import numpy as np
import pytest
import transformers

import fastcollate
import workloads


def share_of_targets(batch, rows):
    return int((batch["labels"] != -100).sum()) / sum(len(row["input_ids"]) for row in rows)


def test_permutation(race):
    tokenizer = workloads.tokenizer()
    rows = [
        {"input_ids": ids}
        for ids in np.random.default_rng(0).integers(1000, 30000, (8, 256)).tolist()
    ]
    calls = {
        "fastcollate": partial(
            fastcollate.DataCollatorForPermutationLanguageModeling(tokenizer), rows
        ),
        "transformers": partial(
            transformers.DataCollatorForPermutationLanguageModeling(tokenizer), rows
        ),
    }
    for call in calls.values():
        assert call()["perm_mask"].shape == (8, 256, 256)
        assert share_of_targets(call(), rows) == pytest.approx(1 / 6, abs=0.03)
    race("permutation, 8 rows of 256", calls, {"transformers": 15})


def test_whole_words(race):
    rows = workloads.text_rows()
    collator = partial(fastcollate.DataCollatorForLanguageModeling, workloads.tokenizer())
    words = collator(whole_word_mask=True, mask_replace_prob=1, random_replace_prob=0)
    calls = {"fastcollate": partial(words, rows), "our token masking": partial(collator(), rows)}
    for call in calls.values():
        assert share_of_targets(call(), rows) == pytest.approx(0.15, abs=0.02)
    race("whole words from markers, medium, real text", calls, {"our token masking": 1 / 2})


def beside_padding(collator, rows):
    padding = fastcollate.DataCollatorWithPadding(collator.tokenizer)
    return {"fastcollate": partial(collator, rows), "our padding": partial(padding, rows)}


def test_span_corruption(race):
    rows = workloads.text_rows("google-t5/t5-small")
    collator = fastcollate.DataCollatorForSpanCorruption(workloads.tokenizer("google-t5/t5-small"))
    assert share_of_targets(collator(rows), rows) == pytest.approx(0.2, abs=0.02)
    race(
        "span corruption, medium, real text", beside_padding(collator, rows), {"our padding": 1 / 3}
    )


def test_replies_only(race):
    name = "FacebookAI/roberta-base"
    rows = workloads.text_rows(name, prefix="### Human: Explain.\n### Assistant: ")
    collator = fastcollate.DataCollatorForCompletionOnlyLM(
        "### Assistant:", "### Human:", tokenizer=workloads.tokenizer(name)
    )
    assert 0.9 < share_of_targets(collator(rows), rows) < 0.99
    race("replies only, medium, real text", beside_padding(collator, rows), {"our padding": 1 / 3})


@pytest.mark.parametrize("layout", [None, fastcollate.Packed()], ids=["padded", "packed"])
def test_fill_in_the_middle(race, layout):
    rows, tokenizer = workloads.text_rows(), workloads.tokenizer()
    sentinels = {"prefix_token": 1, "suffix_token": 2, "middle_token": 3}
    ours = fastcollate.DataCollatorForFillInTheMiddle(tokenizer, layout=layout, **sentinels)
    causal = fastcollate.DataCollatorForLanguageModeling(tokenizer, mlm=False, layout=layout)
    rows = [{name: row[name] for name in ("input_ids", "attention_mask")} for row in rows]
    assert 0.2 < int((ours(rows).input_ids == 1).sum()) / len(rows) < 0.8
    calls = {"fastcollate": partial(ours, rows), "our causal LM": partial(causal, rows)}
    title = f"fill-in-the-middle, medium, {'packed' if layout else 'padded'}"
    race(title, calls, {"our causal LM": 1 / 2})
