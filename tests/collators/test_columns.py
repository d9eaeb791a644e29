"""The columns that transformers refuses or corrupts, and the options that it lacks."""

import warnings

import numpy as np
import pytest

import fastcollate as fc
from reference import load, values

pytestmark = pytest.mark.filterwarnings("error")


def padded(tokenizer, columns, collator=fc.DataCollatorWithPadding, **options):
    """Collates rows that are given by column."""
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return values(collator(tokenizer, return_tensors="np", **options)(rows))


def causal(tokenizer, columns, **options):
    return padded(tokenizer, columns, fc.DataCollatorForLanguageModeling, mlm=False, **options)


IDS = {"input_ids": [[7, 8], [9]]}


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("labels", [[1, 2], [3]], [[1, 2], [-100, 3]]),
        ("word_ids", [[None, 0], [None]], [[-1, 0], [-1, -1]]),
        ("weights", [[0.5, 1], [2]], [[0.5, 1], [0, 2]]),
        ("special_tokens_mask", [[0, 0], [0]], [[0, 0], [1, 0]]),
        ("offset_mapping", [[(0, 1), (1, 2)], [(0, 3)]], [[[0, 1], [1, 2]], [[0, 0], [0, 3]]]),
        ("features", [[1, 2, 3], [4, 5, 6]], [[1, 2, 3], [4, 5, 6]]),
        ("text", ["a", "b"], ["a", "b"]),
        ("words", [["a"], []], [["a"], []]),
        ("meta", [{"a": 1}, {}], [{"a": 1}, {}]),
    ],
)
def test_an_extra_column_follows_the_ids_or_is_left_alone(left_bert, name, cells, expected):
    assert padded(left_bert, IDS | {name: cells})[name] == expected


def test_a_ragged_column_of_its_own_needs_a_pad_value(bert):
    columns = IDS | {"spans": [[1], [2, 3, 4]]}
    with pytest.raises(ValueError, match=r"row 0, column 'spans': 1 values for 2 .*pad_values"):
        padded(bert, columns)
    assert padded(bert, columns, pad_values={"spans": -1})["spans"] == [[1, -1, -1], [2, 3, 4]]
    with pytest.raises(ValueError, match="never to pad"):
        padded(bert, columns, pad_values={"spans": None})


@pytest.mark.parametrize(
    ("name", "pad"),
    [
        ("labels", -100),
        ("position_ids", 0),
        ("word_ids", -1),
        ("completion_mask", 0),
        ("assistant_masks", 0),
    ],
)
def test_a_known_column_is_padded_in_a_batch_of_one_row(bert, name, pad):
    batch = padded(bert, {"input_ids": [[7, 8]], name: [[1, 2]]}, pad_to_multiple_of=3)
    assert batch[name] == [[1, 2, pad]]


@pytest.mark.parametrize("name", ["scores", "labels"])
def test_a_column_that_may_match_the_ids_by_chance_is_stacked_with_one_warning(bert, name):
    rows = [{"input_ids": [7, 8], name: [0.5, 1.0]}]
    collator = fc.DataCollatorWithPadding(bert, pad_to_multiple_of=3, return_tensors="np")
    with pytest.warns(UserWarning, match="pad_values"):
        assert values(collator(rows))[name] == [[0.5, 1.0]]
    assert values(collator(rows))[name] == [[0.5, 1.0]]
    collator.pad_values = {name: 9}
    assert values(collator(rows))[name] == [[0.5, 1.0, 9]]


def test_a_pad_token_is_needed_only_to_pad():
    tokenizer = load("gpt2")
    assert causal(tokenizer, {"input_ids": [[7], [8]]})["labels"] == [[7], [8]]
    with pytest.raises(ValueError, match=r"row 1, column 'input_ids': .*no pad token"):
        causal(tokenizer, IDS)


def test_ragged_rows_with_padding_off_are_refused(bert):
    with pytest.raises(ValueError, match=r"row 1, column 'input_ids': .*padding=True"):
        padded(bert, IDS, padding=False)


def test_a_row_past_max_length_is_cut_only_on_request(bert, left_bert):
    columns = {"input_ids": [[5, 6, 7], [8]], "labels": [[1, 2, 3], [4]], "extra": [[9, 8, 7], [6]]}
    with pytest.raises(ValueError, match=r"row 0.*truncation=True"):
        padded(bert, columns, padding="max_length", max_length=2)
    with pytest.warns(UserWarning, match="truncation=True"):
        assert padded(bert, columns, max_length=2)["input_ids"] == [[5, 6, 7], [8, 0, 0]]
    for collator in (
        fc.DataCollatorWithPadding,
        fc.DataCollatorForTokenClassification,
        fc.DataCollatorForSeq2Seq,
    ):
        assert padded(left_bert, columns, collator, max_length=2, truncation=True) == {
            "input_ids": [[6, 7], [0, 8]],
            "labels": [[2, 3], [-100, 4]],
            "extra": [[8, 7], [0, 6]],
            "attention_mask": [[1, 1], [0, 1]],
        }


def test_truncation_takes_a_rows_own_padding_first(left_bert):
    columns = {"input_ids": [[5, 6, 0, 0]], "attention_mask": [[1, 1, 0, 0]]}
    assert padded(left_bert, columns, max_length=2, truncation=True)["input_ids"] == [[5, 6]]


def test_buckets_give_the_smallest_width_that_fits(bert):
    assert padded(bert, IDS, pad_to_buckets=(8, 1, 3))["input_ids"] == [[7, 8, 0], [9, 0, 0]]
    with pytest.raises(ValueError, match=r"row 0.*pad_to_buckets"):
        padded(bert, IDS, pad_to_buckets=(1,))


def test_a_columns_type_comes_from_all_its_rows(bert):
    assert padded(bert, IDS | {"label": [2, 0.5]})["labels"] == [2, 0.5]
    labels = fc.default_data_collator([{"label": 2}, {"label": 0.5}], "np")["labels"]
    assert (labels.tolist(), labels.dtype) == ([2, 0.5], np.float32)
    tagged = padded(bert, IDS | {"labels": [[1, 0.5], [1]]}, fc.DataCollatorForTokenClassification)
    assert tagged["labels"] == [[1, 0.5], [1, -100]]


@pytest.mark.parametrize("absent", [{}, {"label": None}])
@pytest.mark.parametrize("row", [0, 1])
def test_a_key_in_some_rows_only_is_an_error(bert, absent, row):
    rows = [{"input_ids": [7], "label": 1}]
    rows.insert(row, {"input_ids": [8], **absent})
    for collator in (
        fc.DefaultDataCollator(),
        fc.DataCollatorWithPadding(bert),
        fc.DataCollatorForSeq2Seq(bert),
    ):
        with pytest.raises(ValueError, match=f"row {row}, column 'label': missing or None"):
            collator(rows, "np")


@pytest.mark.parametrize(
    "name", ["labels", "attention_mask", "token_type_ids", "special_tokens_mask"]
)
def test_per_token_columns_of_the_wrong_length_are_errors(bert, name):
    with pytest.raises(
        ValueError, match=f"row 1, column '{name}': 2 values for 1 input_ids; align"
    ):
        padded(bert, IDS | {name: [[1, 1], [1, 1]]}, fc.DataCollatorForTokenClassification)


def test_padded_rows_may_have_labels_for_their_real_tokens_only(bert):
    columns = {
        "input_ids": [[7, 8, 0], [0, 0, 9]],
        "attention_mask": [[1, 1, 0], [0, 0, 1]],
        "labels": [[1, 2], [3]],
    }
    for collator in (fc.DataCollatorForTokenClassification, fc.DataCollatorWithPadding):
        assert padded(bert, columns, collator)["labels"] == [[1, 2, -100], [-100, -100, 3]]


def test_uneven_counts_of_choices_are_an_error(bert):
    with pytest.raises(ValueError, match="row 1, column 'input_ids': 3 choices, but row 0 has 2"):
        padded(bert, {"input_ids": [[[1], [2]], [[1], [2], [3]]]}, fc.DataCollatorForMultipleChoice)


def test_multiple_choice_keeps_per_row_columns_and_names_the_row_at_fault(bert):
    columns = {"input_ids": [[[1], [2, 3]], [[4], [5]]], "id": [7, 8], "text": ["a", "b"]}
    batch = padded(bert, columns, fc.DataCollatorForMultipleChoice)
    assert (batch["id"], batch["text"]) == ([7, 8], ["a", "b"])
    columns["input_ids"][1][1] = [5, "x"]
    with pytest.raises(ValueError, match="row 1, column 'input_ids': choice 1: item 1"):
        padded(bert, columns, fc.DataCollatorForMultipleChoice)


def test_a_decoders_labels_are_padded_on_the_right(left_bert):
    class Model:
        def prepare_decoder_input_ids_from_labels(self, labels):
            return np.pad(labels[:, :-1], ((0, 0), (1, 0)))

    batch = padded(
        left_bert, IDS | {"labels": [[1, 2], [3]]}, fc.DataCollatorForSeq2Seq, model=Model()
    )
    assert batch["input_ids"] == [[7, 8], [0, 9]]
    assert (batch["labels"], batch["decoder_input_ids"]) == ([[1, 2], [3, -100]], [[0, 1], [0, 3]])


def test_left_padded_labels_stay_beside_their_tokens_at_the_models_width(left_bert):
    batch = padded(
        left_bert, IDS | {"labels": [[7, 8], [9]]}, fc.DataCollatorForSeq2Seq, padding="max_length"
    )
    assert batch["labels"][1] == [-100] * 511 + [9]


def test_strings_are_kept_on_request():
    rows = [{"x": 1, "text": "a"}, {"x": 2, "text": "b"}]
    assert list(fc.default_data_collator(rows, "np")) == ["x"]
    assert fc.DefaultDataCollator("np", keep_strings=True)(rows)["text"] == ["a", "b"]


def test_a_real_eos_that_is_also_the_pad_token(gpt2):
    columns = {"input_ids": [[7, 50_256], [9]]}
    with pytest.warns(UserWarning, match="row 0 .*keep_eos=True"):
        assert causal(gpt2, columns)["labels"] == [[7, -100], [9, -100]]
    assert causal(gpt2, columns, keep_eos=True)["labels"] == [[7, 50_256], [9, -100]]
    columns = {"input_ids": [[7, 50_256, 50_256]], "attention_mask": [[1, 1, 0]]}
    assert causal(gpt2, columns, keep_eos=True)["labels"] == [[7, 50_256, -100]]


def test_the_rows_own_labels_are_never_replaced_silently(bert):
    ragged = IDS | {"labels": [[-100, 8], [-100]]}
    with pytest.raises(ValueError, match="keep_labels"):
        causal(bert, ragged)
    with pytest.warns(UserWarning, match="keep_labels"):
        assert causal(bert, {"input_ids": [[7, 8]], "labels": [[-100, 8]]})["labels"] == [[7, 8]]
    with pytest.warns(UserWarning, match="keep_labels"):
        assert causal(bert, IDS | {"labels": [0, 1]})["labels"] == [[7, 8], [9, -100]]
    assert causal(bert, ragged, keep_labels=True)["labels"] == [[-100, 8], [-100, -100]]
    assert causal(bert, ragged, keep_labels=False)["labels"] == [[7, 8], [9, -100]]
    assert causal(bert, IDS | {"labels": IDS["input_ids"]})["labels"] == [[7, 8], [9, -100]]


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
def test_a_prompt_is_never_trained_on_silently(bert, name):
    columns = IDS | {name: [[0, 1], [1]]}
    with pytest.raises(ValueError, match=f"loss_mask='{name}'"):
        causal(bert, columns)
    with pytest.warns(UserWarning, match=f"loss_mask='{name}'"):
        causal(bert, {"input_ids": [[7, 8]], name: [[0, 1]]})
    batch = causal(bert, columns, loss_mask=name)
    assert batch["labels"] == [[-100, 8], [9, -100]]
    assert name not in batch
    with pytest.raises(ValueError, match=f"column '{name}': missing"):
        causal(bert, IDS, loss_mask=name)

    rows = [{"input_ids": [5, 6, 7], name: [0, 0, 1]}]
    with pytest.warns(UserWarning, match=f"loss_mask='{name}'"):
        fc.DataCollatorWithFlattening("np")(rows)
    assert fc.DataCollatorWithFlattening("np", loss_mask=name)(rows)["labels"].tolist() == [
        [-100, -100, 7]
    ]


def test_a_loss_mask_of_the_wrong_length_is_an_error(bert):
    with pytest.raises(ValueError, match="row 0, column 'mask': 1 values for 2 input_ids"):
        causal(bert, IDS | {"mask": [[1], [0, 1]]}, loss_mask="mask")


def test_flattening_removes_padding():
    rows = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [9, 1, 2]},
        {"input_ids": [0, 0], "attention_mask": [0, 0], "labels": [9, 9]},
        {"input_ids": [7, 0, 8, 0], "attention_mask": [1, 0, 1, 0], "labels": [3, 4]},
    ]
    assert values(fc.DataCollatorWithFlattening("np")(rows, separator_id=-1)) == {
        "input_ids": [[5, 6, 7, 8]],
        "labels": [[-1, 2, -1, 4]],
        "position_ids": [[0, 1, 0, 1]],
    }


def test_flattening_gives_one_class_label_for_each_row_that_it_keeps():
    rows = [
        {"input_ids": [5, 6], "labels": 1},
        {"input_ids": [], "labels": 2},
        {"input_ids": [7], "labels": 3},
    ]
    assert fc.DataCollatorWithFlattening("np")(rows)["labels"].tolist() == [1, 3]


def test_a_warning_that_was_an_error_is_given_again(gpt2):
    collator = fc.DataCollatorForLanguageModeling(gpt2, mlm=False, return_tensors="np")
    for _ in range(2):
        with pytest.raises(UserWarning):
            collator([[50_256]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        collator([[50_256]])
        collator([[50_256]])
    assert len(caught) == 1
