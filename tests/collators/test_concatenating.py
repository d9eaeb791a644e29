"""`concatenate=`, for columns of which a row has any number of entries."""

from functools import partial

import numpy as np
import pytest

import fastcollate as fc
from reference import values

BOXES = [[[1, 2], [3, 4]], None, [[5, 6]]]
COLLATORS = {
    "padding": fc.DataCollatorWithPadding,
    "tagging": fc.DataCollatorForTokenClassification,
    "seq2seq": fc.DataCollatorForSeq2Seq,
    "masked": fc.DataCollatorForLanguageModeling,
    "packed": partial(fc.DataCollatorForLanguageModeling, mlm=False, layout=fc.Packed()),
    "replies": lambda bert, **options: fc.DataCollatorForCompletionOnlyLM(
        [7], tokenizer=bert, **options
    ),
    "choices": fc.DataCollatorForMultipleChoice,
}


@pytest.mark.parametrize("name", COLLATORS)
def test_every_padding_collator_concatenates(name, bert, framework):
    ids = [[7, 8, 9], [7, 8], [7, 9, 9, 9]]
    ids = [[row, row] for row in ids] if name == "choices" else ids
    rows = [{"input_ids": row, "boxes": boxes} for row, boxes in zip(ids, BOXES, strict=True)]
    batch = COLLATORS[name](bert, concatenate=["boxes"], return_tensors=framework)(rows)
    assert values(batch)["boxes"] == [[1, 2], [3, 4], [5, 6]]


def test_speech_concatenates():
    from transformers import Wav2Vec2FeatureExtractor

    rows = [{"input_values": [0.5], "spans": spans} for spans in ([[1, 2], [3, 4]], [[5, 6]])]
    collator = fc.DataCollatorForSpeech(Wav2Vec2FeatureExtractor(), concatenate=["spans"])
    assert collator(rows, "np").spans.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_key_may_be_missing_from_any_row_and_a_later_number_widens_the_dtype(bert):
    rows = [{"input_ids": [7]}, {"input_ids": [7], "x": [1]}, {"input_ids": [7], "x": [2, 0.5]}]
    collator = fc.DataCollatorWithPadding(bert, return_tensors="np", concatenate=["x"])
    assert collator(rows).x.tolist() == [1, 2, 0.5]
    assert "x" not in collator([{"input_ids": [7], "x": []}])


def test_ragged_patches_are_refused_with_advice_that_works(bert):
    rows = [
        {"input_ids": [7], "pixel_values": np.ones((n, 6)), "image_grid_thw": [[1, 2, n // 2]]}
        for n in (4, 8)
    ]
    with pytest.raises(fc.RowError, match=r"concatenate=\['pixel_values', \.\.\.\]"):
        fc.DataCollatorWithPadding(bert)(rows, "np")
    batch = fc.DataCollatorWithPadding(bert, concatenate=["pixel_values", "image_grid_thw"])(
        rows, "np"
    )
    assert (batch.pixel_values.shape, batch.image_grid_thw.shape) == ((12, 6), (2, 3))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([[1, 2, 3]], "entries of 3 values"),
        ([[1, 2], [3]], "a sequence of 1"),
        ("text", "expected numbers"),
        (7, "an entry has 1 axes"),
    ],
)
def test_a_bad_cell_names_its_row(cell, message, bert):
    rows = [{"input_ids": [7], "boxes": boxes} for boxes in (*BOXES, cell)]
    with pytest.raises(fc.RowError, match=message) as raised:
        fc.DataCollatorWithPadding(bert, concatenate=["boxes"])(rows, "np")
    assert (raised.value.row, raised.value.column) == (3, "boxes")


def test_one_name_is_no_sequence_of_names(bert):
    with pytest.raises(ValueError, match="concatenate must be a sequence"):
        fc.DataCollatorWithPadding(bert, concatenate="boxes")([{"input_ids": [7]}], "np")
