"""`DataCollatorForSpeech` beside the processor's own `pad`."""

from functools import partial

import numpy as np
import pytest
import transformers

import fastcollate

THEIRS = "the processor's pad"
RATE = 16_000


def rows_of(processor, as_lists):
    """16 clips of 2 to 15 seconds, with 12 labels a second."""
    rng, extractor, rows = np.random.default_rng(0), processor.feature_extractor, []
    name = extractor.model_input_names[0]
    for seconds in rng.uniform(2, 15, 16):
        clip = rng.normal(0, 0.1, int(seconds * RATE)).astype(np.float32)
        audio = extractor(clip, sampling_rate=RATE)[name][0]
        labels = rng.integers(4, 32, int(seconds * 12)).tolist()
        rows.append({name: audio.tolist() if as_lists else audio, "labels": labels})
    return rows


def by_the_processor(processor, rows):
    name = processor.feature_extractor.model_input_names[0]
    audio = [{name: row[name]} for row in rows]
    batch = processor.feature_extractor.pad(audio, return_tensors="pt")
    text = processor.tokenizer.pad([{"input_ids": r["labels"]} for r in rows], return_tensors="pt")
    batch["labels"] = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    return batch


@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
@pytest.mark.parametrize(("container", "target"), [("lists", 5), ("arrays", 2)])
def test_speech(race, name, container, target):
    processor = transformers.AutoProcessor.from_pretrained(name)
    rows = rows_of(processor, container == "lists")
    ours = partial(fastcollate.DataCollatorForSpeech(processor), rows)
    theirs = partial(by_the_processor, processor, rows)
    batch, expected = ours(), theirs()
    assert list(batch) == list(expected)
    assert all(batch[column].equal(expected[column]) for column in expected)
    title = f"speech, {name.partition('/')[2]}, from {container}"
    race(title, {"fastcollate": ours, THEIRS: theirs}, {THEIRS: target}, rounds=7)
