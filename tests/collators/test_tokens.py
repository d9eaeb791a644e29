"""Masked language modelling, by its invariants and its distribution."""

import types

import numpy as np
import pytest

import fastcollate as fc
from reference import load, sentences, shared

ROWS = np.random.default_rng(0).integers(2000, 30_000, (400, 250))


def masker(tokenizer, **options):
    return fc.DataCollatorForLanguageModeling(
        tokenizer, **{"return_tensors": "np", "seed": 0, **options}
    )


def assert_rate(hits, expected):
    """Within 4.5 standard deviations."""
    assert abs(hits.mean() - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / hits.size)


@pytest.mark.parametrize(
    ("chosen", "masked", "random"), [(0.15, 0.8, 0.1), (0.4, 0.3, 0.7), (0.01, 0, 0), (1, 1, 0)]
)
def test_every_rate_is_the_one_asked_for(bert, chosen, masked, random):
    options = {
        "mlm_probability": chosen,
        "mask_replace_prob": masked,
        "random_replace_prob": random,
    }
    batch = masker(bert, **options)(ROWS)
    targets = batch["labels"] != -100
    assert (batch["labels"][targets] == ROWS[targets]).all()
    assert (batch["input_ids"][~targets] == ROWS[~targets]).all()
    inputs = batch["input_ids"][targets]
    assert_rate(targets, chosen)
    assert_rate(inputs == bert.mask_token_id, masked)
    assert_rate((inputs != bert.mask_token_id) & (inputs != ROWS[targets]), random)


def test_positions_rows_and_batches_are_independent(bert):
    collator = masker(bert)
    targets, later = (collator([ROWS[0]] * 2000)["labels"] != -100 for _ in range(2))
    for position in targets.T:
        assert_rate(position, 0.15)
    for gap in (1, 2, 63, 64, 65, 128):
        assert_rate(targets[:, gap:] & targets[:, :-gap], 0.15**2)
    assert_rate(targets[1::2] & targets[::2], 0.15**2)
    assert_rate(targets & later, 0.15**2)
    assert targets.sum(1).var() == pytest.approx(250 * 0.15 * 0.85, rel=0.15)


@pytest.mark.parametrize("name", ["bert", "roberta"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_exactly_the_ordinary_tokens_can_be_chosen(name, side, framework):
    tokenizer = shared(name, side)
    rows = [tokenizer(text, "pair", padding="max_length", max_length=20) for text in sentences(9)]
    ids = fc.DataCollatorWithPadding(tokenizer)(rows, "np")["input_ids"]
    labels = np.asarray(masker(tokenizer, mlm_probability=1)(rows, framework)["labels"])
    assert (labels == np.where(np.isin(ids, tokenizer.all_special_ids), -100, ids)).all()


def test_the_rows_own_masks_protect_tokens_and_are_consumed(bert):
    rows = [
        {
            "input_ids": [2000, 2001, 2002, 99_999],
            "special_tokens_mask": [1, 0, 0, 0],
            "attention_mask": [1, 0, 1, 1],
            "offset_mapping": [(0, 1)] * 4,
        }
    ]
    batch = masker(bert, mlm_probability=1)(rows)
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    assert batch["labels"].tolist() == [[-100, -100, 2002, 99_999]]


def test_tokens_made_special_later_are_never_masked():
    tokenizer = load("bert")
    collator = masker(tokenizer, mlm_probability=1)
    assert collator([[2000, 30_522]])["labels"].tolist() == [[2000, 30_522]]
    tokenizer.add_tokens(["<entity>"], special_tokens=True)
    assert collator([[2000, 30_522]])["labels"].tolist() == [[2000, -100]]
    tokenizer.add_tokens(["to"], special_tokens=True)
    assert collator([[2000, 30_522]])["labels"].tolist() == [[-100, -100]]


@pytest.mark.parametrize(("special", "expected"), [([0, 2], [1, 3, 4]), (range(5), range(5))])
def test_random_tokens_are_uniform_over_the_ordinary_ones_if_there_are_any(special, expected):
    tokenizer = types.SimpleNamespace(
        pad_token_id=0, mask_token_id=2, vocab_size=5, all_special_ids=special
    )
    collator = masker(tokenizer, mlm_probability=1, mask_replace_prob=0, random_replace_prob=1)
    ids = collator(ROWS)["input_ids"]
    assert np.unique(ids).tolist() == list(expected)
    for index in expected:
        assert_rate(ids == index, 1 / len(expected))


def test_min_masked_tops_rows_up_evenly(bert):
    rows = [[101, 2000, 2001, 2002, 2003, 102]] * 4000 + [[101, 2000, 102], [101, 102]]
    targets = masker(bert, mlm_probability=0.01, min_masked=2)(rows)["labels"] != -100
    assert targets.sum(1)[-2:].tolist() == [1, 0]
    assert targets[:-2].sum(1).min() == 2
    for position in targets[:-2, 1:5].T:
        assert_rate(position, 0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"mlm_probability": 1.5},
        {"mlm_probability": None},
        {"mask_replace_prob": 0.95},
        {"min_masked": -1},
        {"mlm": False, "whole_word_mask": True},
        {"keep_labels": True},
    ],
)
def test_bad_options_are_refused_at_construction(bert, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        masker(bert, **options)


def test_masking_needs_a_mask_token(gpt2):
    with pytest.raises(ValueError, match="mlm=False"):
        masker(gpt2)


WHOLE = {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0}
PROSE = [
    "unbelievably tokenization hippopotamus is antidisestablishmentarianism",
    "a zygomorphic b",
]


@pytest.mark.parametrize("name", ["bert", "roberta", "FacebookAI/xlm-roberta-base"])
@pytest.mark.parametrize("source", ["word_ids", "offset_mapping", "markers"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_words_are_masked_whole_and_at_the_rate_asked_for(name, source, side):
    tokenizer = shared(name, side)
    encodings = [tokenizer(text, return_offsets_mapping=True) for text in PROSE] * 500
    worded = [{**row, "word_ids": row.word_ids()} for row in encodings]
    words = fc.DataCollatorWithPadding(tokenizer)(worded, "np")["word_ids"]
    rows = [{key: row[key] for key in ("input_ids", source) if key in row} for row in worded]
    batch = masker(tokenizer, **WHOLE)(rows)
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    targets = batch["labels"] != -100
    assert not targets[words == -1].any()
    is_inner = (words[:, 1:] == words[:, :-1]) & (words[:, 1:] >= 0)
    assert is_inner.sum() > 3000
    assert (targets[:, 1:] == targets[:, :-1])[is_inner].all()
    starts = ~is_inner & (words[:, 1:] >= 0)
    assert_rate(targets[:, 1:][starts], 0.15)
    assert_rate((targets[:, 1:] & targets[:, :-1])[starts & (words[:, :-1] >= 0)], 0.15**2)


def test_a_newline_ends_a_word():
    tokenizer = shared("roberta")
    rows = [tokenizer("one\ntwo")] * 200
    targets = masker(tokenizer, mlm_probability=0.5, **WHOLE)(rows)["labels"] != -100
    assert len(np.unique(targets, axis=0)) == 8


def test_whole_word_masking_drops_random_replacement_with_a_warning(bert):
    with pytest.warns(UserWarning, match="mask_replace_prob=1"):
        collator = masker(bert, whole_word_mask=True)
    batch = collator(ROWS)
    assert (batch["input_ids"][batch["labels"] != -100] == bert.mask_token_id).all()


@pytest.mark.filterwarnings("ignore")
def test_berts_whole_words_fill_a_budget_and_follow_chinese_ref(bert):
    collator = fc.DataCollatorForWholeWordMask(
        bert, mlm_probability=0.3, return_tensors="np", seed=0
    )
    rows = [{"input_ids": [101, *range(2000, 2008), 102], "chinese_ref": [2, 3, 6]}] * 300
    rows.append({"input_ids": [101, 2000, 102], "chinese_ref": []})
    batch = collator(rows)
    targets = (batch["labels"] != -100)[:-1]
    assert list(batch) == ["input_ids", "labels"]
    assert (targets.sum(1) <= 3).all()
    assert (targets[:, [1, 2, 5]] == targets[:, [2, 3, 6]]).all()
    assert targets[:, 1:9].any(0).all()


def test_berts_whole_words_honour_min_masked(bert):
    collator = fc.DataCollatorForWholeWordMask(bert, return_tensors="np", min_masked=1)
    assert (collator([bert("zygomorphic")])["labels"] != -100).sum() == len(
        bert.tokenize("zygomorphic")
    )


@pytest.mark.filterwarnings("ignore")
def test_berts_whole_words_agree_with_transformers_in_distribution(bert):
    import transformers

    if transformers.__version__ >= "5":
        pytest.skip("transformers 5 removed it")
    rows = [dict(bert(PROSE[0] + " and a few short words")), dict(bert(PROSE[1]))] * 1500
    theirs, ours = (
        library.DataCollatorForWholeWordMask(bert, return_tensors="np", seed=1)(rows)
        for library in (transformers, fc)
    )
    assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {
        k: (v.dtype, v.shape) for k, v in theirs.items()
    }
    for first in (0, 1):
        rates = [(batch["labels"][first::2] != -100).mean(0) for batch in (ours, theirs)]
        assert rates[0] == pytest.approx(rates[1], abs=0.07)
    shares = [
        (b["input_ids"] == bert.mask_token_id).sum() / (b["labels"] != -100).sum()
        for b in (ours, theirs)
    ]
    assert shares[0] == pytest.approx(shares[1], abs=0.03)
