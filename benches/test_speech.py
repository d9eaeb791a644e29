"""`DataCollatorForSpeech` beside the processor's own `pad`."""

from functools import partial

import pytest
import transformers

import fastcollate
import peers
import workloads

THEIRS = "the processor's pad"


@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
@pytest.mark.parametrize(("container", "target"), [("lists", 5), ("arrays", 2)])
def test_speech(race, name, container, target):
    processor = transformers.AutoProcessor.from_pretrained(name)
    rows = workloads.clips(processor, container == "lists")
    ours = partial(fastcollate.DataCollatorForSpeech(processor), rows)
    theirs = partial(peers.by_the_processor, processor, rows)
    batch, expected = ours(), theirs()
    assert list(batch) == list(expected)
    assert all(batch[column].equal(expected[column]) for column in expected)
    title = f"speech, {name.partition('/')[2]}, from {container}"
    race(title, {"fastcollate": ours, THEIRS: theirs}, {THEIRS: target}, rounds=7)
