"""Rows that were padded when they were tokenized."""

import warnings

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import BatchWarning, Packed
from reference import shared, values

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")

EOS = 50256
CLEAN = [[64, 65], [66, 67, 68]]


def rows_of(ids, pad=None, has_mask=True, has_labels=True, side="right", container=list):
    def pad_to_five(cell, value):
        fill = [] if pad is None else [value] * (5 - len(cell))
        return container(cell + fill if side == "right" else fill + cell)

    return [
        {"input_ids": pad_to_five(row, pad)}
        | ({"attention_mask": pad_to_five([1] * len(row), 0)} if has_mask else {})
        | ({"labels": pad_to_five(row, pad)} if has_labels else {})
        for row in ids
    ]


def own_labels(tokenizer, **options):
    return fc.DataCollatorForLanguageModeling(tokenizer, mlm=False, keep_labels=True, **options)


KEEPING_LABELS = [
    fc.DataCollatorWithPadding,
    fc.DataCollatorForSeq2Seq,
    fc.DataCollatorForTokenClassification,
    own_labels,
]


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("has_mask", [True, False])
@pytest.mark.parametrize("make", KEEPING_LABELS)
def test_labels_on_padding_warn_once_and_the_advice_removes_them(make, has_mask, side, container):
    bert = shared("bert", side)
    rows = rows_of(CLEAN, 0, has_mask, side=side, container=container)
    collator = make(bert, return_tensors="np")
    with pytest.warns(BatchWarning, match="row 0 .*padded already.*remove_padding=True"):
        assert collator(rows).labels.shape == (2, 5)
    collator(rows)
    batch = make(bert, return_tensors="np", remove_padding=True)(rows)
    assert values(batch) == values(make(bert, return_tensors="np")(rows_of(CLEAN, None, has_mask)))


@pytest.mark.parametrize("make", KEEPING_LABELS)
def test_a_mask_tells_an_eos_that_pads_from_a_real_one(make, gpt2):
    rows = [{"input_ids": [64, EOS, EOS, EOS], "attention_mask": [1, 1, 0, 0]}]
    rows[0]["labels"] = rows[0]["input_ids"]
    with pytest.warns(BatchWarning, match="would learn to predict it"):
        make(gpt2)(rows, "np")
    assert make(gpt2, remove_padding=True)(rows, "np").labels.tolist() == [[64, EOS]]


@pytest.mark.parametrize("make", KEEPING_LABELS)
def test_without_a_mask_the_first_eos_of_a_run_is_real(make, gpt2):
    rows = rows_of([[64, EOS], [65, 66, 67, 68, EOS]], EOS, has_mask=False)
    with pytest.warns(BatchWarning, match="row 0 "):
        make(gpt2)(rows, "np")
    assert make(gpt2, remove_padding=True)(rows, "np").labels[0].tolist() == [64, EOS] + [-100] * 3


@pytest.mark.parametrize("make", KEEPING_LABELS)
def test_clean_rows_are_quiet(make, gpt2, bert):
    assert make(gpt2)(rows_of([[64, EOS], [EOS, 65, EOS]], has_mask=False), "np").labels.size == 6
    hidden = [{"input_ids": [7, 0, 0], "attention_mask": [1, 0, 0], "labels": [7, -100, -100]}]
    assert make(bert)(hidden, "np").labels.tolist() == [[7, -100, -100]]


def test_class_zero_on_real_tokens_is_no_padding(bert):
    rows = [{"input_ids": [7, 8, 9], "labels": [2, 0, 0]}, {"input_ids": [7], "labels": [0]}]
    assert fc.DataCollatorForTokenClassification(bert)(rows, "np").labels[0].tolist() == [2, 0, 0]


def masked(tokenizer, **options):
    return fc.DataCollatorForLanguageModeling(tokenizer, seed=0, per_example=True, **options)


def packed(tokenizer, **options):
    return masked(tokenizer, layout=Packed(), **options)


@pytest.mark.parametrize("make", [fc.DataCollatorWithPadding, masked, packed])
def test_padding_that_no_mask_hides_would_be_attended_to(make, bert):
    rows, clean = (rows_of(CLEAN, pad, False, False) for pad in (0, None))
    with pytest.warns(BatchWarning, match="takes it for text.*remove_padding=True"):
        make(bert)(rows, "np")
    assert values(make(bert, remove_padding=True)(rows, "np")) == values(make(bert)(clean, "np"))


def test_an_encoder_decoders_padded_targets_lose_their_padding(t5):
    rows = [{"input_ids": [7, 1], "labels": [8, 1, 0, 0]}, {"input_ids": [1], "labels": [1, 0, 0]}]
    with pytest.warns(BatchWarning, match="would learn to predict it"):
        fc.DataCollatorForSeq2Seq(t5)(rows, "np")
    batch = fc.DataCollatorForSeq2Seq(t5, remove_padding=True)(rows, "np")
    assert batch.labels.tolist() == [[8, 1], [1, -100]]


def test_choices_lose_their_padding(bert):
    rows = [{"input_ids": [[7, 0, 0], [8, 9, 0]], "label": 1}]
    with pytest.warns(BatchWarning, match="remove_padding=True"):
        fc.DataCollatorForMultipleChoice(bert)(rows, "np")
    batch = fc.DataCollatorForMultipleChoice(bert, remove_padding=True)(rows, "np")
    assert batch.attention_mask.tolist() == [[[1, 0], [1, 1]]]


def test_groups_and_pad_batch_lose_their_padding(bert):
    rows = [{"query_input_ids": [7, 0, 0], "passage": {"input_ids": [8, 9, 0]}}]
    with pytest.warns(BatchWarning, match="remove_padding=True"):
        fc.DataCollatorWithPadding(bert)(rows, "np")
    batch = fc.DataCollatorWithPadding(bert, remove_padding=True)(rows, "np")
    assert (batch.query_input_ids.tolist(), batch.passage.input_ids.tolist()) == ([[7]], [[8, 9]])
    padded = fc.pad_batch(bert, [{"input_ids": [7, 0]}], return_tensors="np", remove_padding=True)
    assert padded.input_ids.tolist() == [[7]]


@pytest.mark.parametrize(
    "collator",
    [fc.DataCollatorWithFlattening(pad_token_id=EOS), fc.trl.DataCollatorForLanguageModeling(EOS)],
)
def test_collators_without_a_tokenizer_ask_for_the_mask(collator):
    with pytest.warns(BatchWarning, match="Give the rows their attention_mask"):
        collator(rows_of(CLEAN, EOS, has_mask=False), "np")
    assert values(collator(rows_of(CLEAN, EOS), "np")) == values(collator(rows_of(CLEAN), "np"))


def test_the_default_collator_warns_of_labels_that_copy_padding(gpt2):
    rows = rows_of(CLEAN, EOS)
    with pytest.warns(BatchWarning, match=r"DataCollatorForSeq2Seq\(tokenizer, remove_padding"):
        fc.default_data_collator(rows, "np")
    batch = fc.DataCollatorForSeq2Seq(gpt2, remove_padding=True)(rows, "np")
    assert batch.labels.tolist() == [[64, 65, -100], [66, 67, 68]]
    for row in rows:
        row["labels"] = [-100 if label == EOS else label for label in row["labels"]]
    assert fc.default_data_collator(rows, "np").labels.min() == -100


def test_padded_preference_pairs_warn():
    with pytest.warns(BatchWarning, match="Tokenize without padding"):
        fc.trl.DataCollatorForReward(0)([{"chosen_ids": [7, 0, 0], "rejected_ids": [8]}], "np")


def test_a_warning_that_is_an_error_is_raised_every_time(bert):
    collator, rows = fc.DataCollatorForSeq2Seq(bert, return_tensors="np"), rows_of(CLEAN, 0)
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error", BatchWarning)
            with pytest.raises(BatchWarning):
                collator(rows)
