"""Labels that are classes, targets or tags, and what truncation and dropping do to them."""

import pickle

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import BatchWarning, RowError
from reference import shared, values

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")

SIX_CLASSES = {"input_ids": [101, 7, 7, 7, 7, 102], "labels": [0, 1, 1, 0, 0, 1]}


def as_arrays(row):
    return {name: np.array(cell) for name, cell in row.items()}


@pytest.mark.parametrize("container", [dict, as_arrays])
@pytest.mark.parametrize(
    "options",
    [
        {"pad_to_multiple_of": 8},
        {"padding": "max_length", "max_length": 8},
        {"pad_to_buckets": [8]},
        {"truncation": True, "max_length": 4},
    ],
    ids=str,
)
def test_as_many_classes_as_tokens_are_stacked(bert, container, options):
    rows = [container(SIX_CLASSES)] * 2
    with pytest.warns(BatchWarning, match=r"pad_values=\{'labels': None\}"):
        batch = fc.DataCollatorWithPadding(bert, **options)(rows, "np")
    assert batch.labels.tolist() == [SIX_CLASSES["labels"]] * 2
    for value, width in [(None, 6), (-100, batch.input_ids.shape[1])]:
        collator = fc.DataCollatorWithPadding(bert, **options, pad_values={"labels": value})
        assert collator(rows, "np").labels.shape == (2, width)


def test_labels_that_were_ragged_with_the_ids_stay_per_token(bert):
    collator = fc.DataCollatorWithPadding(bert, pad_to_multiple_of=8, return_tensors="np")
    collator([SIX_CLASSES, {"input_ids": [101, 102], "labels": [0, 1]}])
    for one in (collator, pickle.loads(pickle.dumps(collator))):
        assert one([SIX_CLASSES]).labels.tolist() == [[0, 1, 1, 0, 0, 1, -100, -100]]


def test_labels_with_a_third_value_are_per_token(bert):
    collator = fc.DataCollatorWithPadding(bert, pad_to_multiple_of=4, return_tensors="np")
    assert collator([{"input_ids": [7, 8], "labels": [0, 2]}]).labels.tolist() == [
        [0, 2, -100, -100]
    ]


def prompted(**options):
    row = {"input_ids": [5, 6, 7, 8, 9, 10], "labels": [-100] * 5 + [10]}
    return fc.DataCollatorForSeq2Seq(shared("bert"), truncation=True, **options), row, "labels"


def tagged(**options):
    collator = fc.DataCollatorForTokenClassification(shared("bert"), truncation=True, **options)
    return collator, *prompted()[1:]


def packed(**options):
    return prompted(layout=fc.Packed(), **options)


def with_a_loss_mask(**options):
    row = {"input_ids": [5, 6, 7, 8, 9, 10], "completion_mask": [0] * 5 + [1]}
    collator = fc.DataCollatorWithPadding(shared("bert"), truncation=True, **options)
    return collator, row, "completion_mask"


def preferred(**options):
    row = {"prompt_ids": [5, 6, 7, 8, 9], "chosen_ids": [10], "rejected_ids": [11]}
    return fc.trl.DataCollatorForPreference(0, **options), row, "completion_mask"


@pytest.mark.parametrize("make", [prompted, tagged, packed, with_a_loss_mask, preferred])
def test_truncation_that_leaves_nothing_to_learn_is_counted(make):
    collator, row, learnt = make(max_length=4)
    with pytest.warns(BatchWarning, match="left 3 rows so far.*raise max_length"):
        assert (collator([row] * 3, "np")[learnt] <= 0).all()
    collator([row] * 6, "np")
    with pytest.warns(BatchWarning, match="left 11 rows so far"):
        collator([row] * 2, "np")
    assert (make(max_length=6)[0]([row], "np")[learnt] > 0).any()


def test_a_row_that_had_no_label_before_truncation_is_not_counted():
    collator, row, _ = prompted(max_length=4)
    assert collator([row | {"labels": [-100] * 6}], "np").labels.tolist() == [[-100] * 4]


DECODED = [
    {"input_ids": [7], "labels": [4, 5, 1], "decoder_input_ids": [0, 4, 5]},
    {"input_ids": [8, 9], "labels": [1], "decoder_input_ids": [0]},
]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({}, 3),
        ({"pad_to_multiple_of": 4}, 4),
        ({"padding": "max_length", "max_length": 5}, 5),
        ({"truncation": True, "max_length": 2}, 2),
    ],
)
def test_decoder_columns_follow_the_labels(side, options, width):
    rows = [row | {"decoder_attention_mask": [1] * len(row["labels"])} for row in DECODED]
    tokenizer = shared("gpt2", side)
    batch = fc.DataCollatorForSeq2Seq(tokenizer, **options)(rows, "np")
    is_real = batch.labels != -100
    assert batch.labels.shape == (2, width)
    assert batch.decoder_attention_mask.tolist() == (1 * is_real).tolist()
    assert (batch.decoder_input_ids != tokenizer.pad_token_id).tolist() == is_real.tolist()


USER, ASSISTANT, TOOL = 50, 51, 52


@pytest.mark.parametrize("layout", [None, fc.Packed()])
def test_a_tools_turn_gets_no_loss(bert, layout):
    row = [USER, 7, ASSISTANT, 8, TOOL, 9, ASSISTANT, 10, USER, 11]
    collator = fc.DataCollatorForCompletionOnlyLM(
        [ASSISTANT], [[USER], [TOOL]], tokenizer=bert, layout=layout
    )
    labels = collator([row], "np").labels
    assert labels[labels != -100].tolist() == [8, 10]


def test_instruction_templates_may_be_text_and_ids():
    pytest.importorskip("transformers")
    gpt2 = shared("gpt2")
    templates = ("\nUser:", gpt2.encode("\nTool:"))
    collator = fc.DataCollatorForCompletionOnlyLM("\nBot:", templates, tokenizer=gpt2)
    labels = collator([gpt2("\nUser: a\nBot: b\nTool: c\nBot: d\nUser: e")], "np").labels
    assert gpt2.decode(labels[labels != -100]) == " b d"


def test_wrapped_packs_get_an_eos_on_request():
    datasets, t5 = pytest.importorskip("datasets"), shared("t5")
    collator = fc.DataCollatorForSpanCorruption(t5, append_eos=True, return_tensors="np")
    rows = datasets.Dataset.from_dict({"input_ids": [[*range(100, 200), t5.eos_token_id]] * 9})
    packs = fc.pack_dataset(rows, collator.raw_length(64, eos=False), strategy="wrapped")
    batch = collator(packs.to_list()[:-1])
    assert (batch.input_ids.shape[1], batch.attention_mask.min()) == (64, 1)
    assert {*batch.input_ids[:, -1], *batch.labels[:, -1]} == {t5.eos_token_id}
    ended = collator([[7] * 20 + [t5.eos_token_id]])
    assert [(ended[name] == t5.eos_token_id).sum() for name in ("input_ids", "labels")] == [1, 1]


TYPED = [
    {"input_ids": [7, 8], "token_type_ids": [0, 1]},
    {"input_ids": [9], "token_type_ids": [1]},
]


def test_flattening_warns_of_a_column_that_it_drops_and_keeps_it_on_request():
    with pytest.warns(BatchWarning, match=r"keep_columns=\['token_type_ids'\]"):
        assert "token_type_ids" not in fc.DataCollatorWithFlattening("np")(TYPED)
    collator = fc.DataCollatorWithFlattening("np", capacity=4, keep_columns=["token_type_ids"])
    assert collator(TYPED).token_type_ids.tolist() == [[0, 1, 1, 0]]
    with pytest.raises(RowError, match="take it out of keep_columns"):
        collator([{"input_ids": [7]}])


def test_flattening_warns_of_audio():
    with pytest.warns(BatchWarning, match="'input_features' is left out"):
        fc.DataCollatorWithFlattening("np")([{"input_ids": [7], "input_features": np.ones((3, 4))}])


def test_flattening_is_quiet_about_columns_that_change_nothing():
    row = {"input_ids": [7, 8], "token_type_ids": [0, 0], "special_tokens_mask": [1, 0]}
    batch = fc.DataCollatorWithFlattening("np")([row | {"text": "a", "length": 2}])
    assert list(batch) == ["input_ids", "labels", "position_ids"]


def test_the_other_joining_collators_warn_of_what_they_drop(bert):
    with pytest.warns(BatchWarning, match="DataCollatorWithFlattening"):
        fc.trl.DataCollatorForLanguageModeling(0)(TYPED, "np")
    replies = fc.DataCollatorForCompletionOnlyLM([7], tokenizer=bert, padding_free=True)
    with pytest.warns(BatchWarning, match=r"Packed\(return_flash_attn_kwargs=True\)"):
        dropped = replies(TYPED[:1], "np")
    replies.layout = fc.Packed(return_flash_attn_kwargs=True)
    assert values(replies(TYPED[:1], "np")) == values(dropped) | {"token_type_ids": [[0, 1]]}
