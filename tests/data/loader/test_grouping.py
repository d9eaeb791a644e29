"""Which rows share a batch, and how the batches are dealt to ranks."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import Loader

TOKENIZER = SimpleNamespace(pad_token_id=0)
PADDER = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
FLATTENER = fc.DataCollatorWithFlattening("np")

some_lengths = st.lists(st.integers(1, 40), max_size=60)


def rows_of(lengths):
    return [{"input_ids": [n + 1] * length, "row": n} for n, length in enumerate(lengths)]


def log_normal(count, sigma=0.8):
    return np.random.default_rng(0).lognormal(5, sigma, count).clip(1, 2048).astype(int)


def fewest_batches(lengths, budget):
    left, batches = sorted(lengths, reverse=True), 0
    while left:
        left, batches = left[budget // left[0] :], batches + 1
    return batches


def test_batches_by_count_keep_the_order_and_the_last_rows():
    assert list(Loader(range(5), list, batch_size=2)) == [[0, 1], [2, 3], [4]]
    assert list(Loader(range(5), list, batch_size=2, drop_last=True)) == [[0, 1], [2, 3]]


def test_a_seed_gives_the_same_order_in_every_release():
    loader = Loader(range(8), list, batch_size=8, shuffle=True, seed=5)
    assert list(loader) + list(loader) == [[3, 4, 2, 6, 5, 0, 1, 7], [1, 7, 5, 6, 2, 3, 0, 4]]


def test_a_shuffle_is_uniform():
    loader = Loader(range(3), tuple, batch_size=3, shuffle=True)
    _, counts = np.unique(
        [batch for _ in range(1200) for batch in loader], axis=0, return_counts=True
    )
    assert len(counts) == 6
    assert 150 < counts.min() <= counts.max() < 250


def test_a_large_seed_is_not_a_small_seed_in_a_later_epoch():
    large = Loader(range(50), list, batch_size=50, shuffle=True, seed=2**32)
    small = Loader(range(50), list, batch_size=50, shuffle=True, seed=0)
    small.set_epoch(1)
    assert list(large) != list(small)


@pytest.mark.parametrize("limit", [{"batch_size": 2}, {"max_tokens": 8}, {"pack": 8}])
def test_no_rows_make_no_batches(limit):
    loader = Loader([], FLATTENER, shuffle=True, rank=1, world_size=2, **limit)
    assert (len(loader), list(loader)) == (0, [])


@pytest.mark.slow
@settings(max_examples=200)
@given(
    lengths=some_lengths,
    budget=st.integers(48, 200),
    batch_size=st.none() | st.integers(1, 5),
    padding=st.sampled_from(
        [
            {},
            {"pad_to_multiple_of": 8},
            {"pad_to_buckets": (41, 7, 20)},
            {"pad_to_buckets": (7, 41), "pad_to_multiple_of": 6},
            {"padding": "max_length", "max_length": 42, "pad_to_multiple_of": 4},
            {"truncation": True, "max_length": 10, "pad_to_multiple_of": 4},
        ]
    ),
)
def test_inputs_and_labels_stay_within_the_budget(lengths, budget, batch_size, padding):
    rows = [row | {"labels": [1] * (41 - len(row["input_ids"]))} for row in rows_of(lengths)]
    collator = fc.DataCollatorForSeq2Seq(TOKENIZER, return_tensors="np", **padding)
    loader = Loader(rows, collator, max_tokens=budget, batch_size=batch_size, shuffle=True)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert sorted(n for batch in batches for n in batch.row) == list(range(len(rows)))
    for batch in batches:
        assert max(batch.input_ids.size, batch.labels.size) <= budget
        assert len(batch.row) <= (batch_size or budget)


def test_truncated_rows_count_as_their_cut_length():
    collator = fc.DataCollatorWithPadding(TOKENIZER, True, 4, None, "np", truncation=True)
    loader = Loader(rows_of([100] * 4), collator, max_tokens=8)
    assert [batch.input_ids.shape for batch in loader] == [(2, 4), (2, 4)]


def test_every_choice_counts():
    rows = [{"input_ids": [[7] * 2, [8] * 5], "label": 0}] * 4
    collator = fc.DataCollatorForMultipleChoice(TOKENIZER, return_tensors="np")
    shapes = [batch.input_ids.shape for batch in Loader(rows, collator, max_tokens=29)]
    assert shapes == [(2, 2, 5), (2, 2, 5)]


def test_padding_that_a_wrapper_hides_is_caught():
    hidden = fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=8, return_tensors="np")
    loader = Loader(rows_of([2] * 4), lambda rows: hidden(rows), max_tokens=8)
    with pytest.raises(ValueError, match=r"shape \(4, 8\), more than max_tokens=8.*wraps"):
        list(loader)
    wrapper = functools.wraps(hidden)(lambda rows: hidden(rows))
    loader = Loader(rows_of([2] * 4), wrapper, max_tokens=8)
    assert [batch.input_ids.shape for batch in loader] == [(1, 8)] * 4


@pytest.mark.parametrize(("count", "sigma", "budget"), [(5000, 1.0, 8192), (20_000, 0.5, 32_768)])
def test_most_tokens_are_real_and_no_batch_comes_again(count, sigma, budget):
    lengths = log_normal(count, sigma)
    rows = [np.ones(length, np.int8) for length in lengths]
    sampler = Loader(rows, PADDER, max_tokens=budget, shuffle=True).batch_sampler
    first, second = list(sampler), list(sampler)
    padded = sum(len(batch) * lengths[batch].max() for batch in first)
    assert lengths.sum() / padded > 0.9
    assert len(first) == len(second) <= 1.05 * fewest_batches(lengths, budget)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.1 * len(first)


def test_packs_are_full_and_differ_between_epochs():
    lengths = log_normal(3000)
    loader = Loader([np.ones(n, np.int8) for n in lengths], FLATTENER, pack=2048, shuffle=True)
    first, second = list(loader.batch_sampler), list(loader.batch_sampler)
    assert len(first) == len(second) == len(fc.plan_packing(lengths, 2048))
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.2 * len(first)
    assert max(batch.input_ids.shape for batch in loader) == (1, 2048)


def test_packs_fill_the_lines_of_a_dense_batch():
    collator = fc.DataCollatorWithFlattening("np", capacity=64)
    rows = rows_of(np.random.default_rng(0).integers(1, 60, 300).tolist())
    loader = Loader(rows, collator, pack=64, batch_size=4, shuffle=True, drop_last=True)
    assert {batch.input_ids.shape for batch in loader} == {(4, 64)}
    assert max(batch.input_ids.size for batch in Loader(rows, collator, max_tokens=256)) == 256


def test_with_pack_batch_size_counts_packs():
    loader = Loader(rows_of([5, 3, 4, 4, 6]), FLATTENER, pack=8, batch_size=2)
    assert sorted(batch.input_ids.size for batch in loader) in ([6, 16], [8, 14])


@pytest.mark.parametrize(
    "collator",
    [PADDER, fc.default_data_collator, fc.DefaultDataCollator("np"), lambda rows: PADDER(rows)],
)
def test_pack_refuses_a_collator_that_keeps_rows_apart(collator):
    with pytest.raises(ValueError, match=r"them apart.*pass max_tokens"):
        list(Loader(rows_of([2, 2]), collator, pack=8))


@pytest.mark.slow
@settings(max_examples=200)
@given(
    lengths=some_lengths,
    world_size=st.integers(1, 7),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    limit=st.sampled_from(
        [
            {"batch_size": 1},
            {"batch_size": 4},
            {"max_tokens": 40},
            {"max_tokens": 100},
            {"pack": 40},
            {"pack": 40, "batch_size": 2},
        ]
    ),
)
def test_ranks_take_equal_steps_and_share_every_row_once(
    lengths, world_size, shuffle, drop_last, limit
):
    def sampler(rank, size):
        options = {"shuffle": shuffle, "drop_last": drop_last, "rank": rank, "world_size": size}
        return Loader(rows_of(lengths), FLATTENER, **limit, **options).batch_sampler

    alone = len(sampler(0, 1))
    if "max_tokens" in limit and alone > len(lengths) - world_size:
        assert alone == fewest_batches(lengths, limit["max_tokens"])
    steps = alone // world_size if drop_last else math.ceil(alone / world_size)
    if steps * world_size > len(lengths):
        with pytest.raises(ValueError, match="drop_last=True"):
            sampler(0, world_size)
        return
    samplers = [sampler(rank, world_size) for rank in range(world_size)]
    for _epoch in range(2):
        shares = [list(one) for one in samplers]
        assert {*map(len, shares), *map(len, samplers)} == {steps}
        batches = [batch for share in shares for batch in share]
        seen = sorted(n for batch in batches for n in batch)
        assert seen == (sorted(set(seen)) if drop_last else list(range(len(lengths))))
        for batch in batches:
            sizes = [lengths[n] for n in batch]
            assert len(batch) * max(sizes) <= limit.get("max_tokens", math.inf)
            assert sum(sizes) <= limit.get("pack", 40) * limit.get("batch_size", 100)


def test_evening_out_splits_the_last_full_batches():
    shares = [list(Loader(range(9), list, batch_size=4, rank=r, world_size=2)) for r in (0, 1)]
    assert shares == [[[0, 1, 2, 3], [6, 7]], [[4, 5], [8]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass batch_size, max_tokens or pack"),
        ({"batch_size": 0}, "batch_size must be an integer from 1"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"batch_size": True}, "batch_size must be"),
        ({"max_tokens": 8, "pack": 8}, "so pass one"),
        ({"pack": 2**31}, "pack must be"),
        ({"batch_size": 1, "seed": None}, "seed must be"),
        ({"batch_size": 1, "shuffle": "no"}, "shuffle must be True or False"),
        ({"batch_size": 1, "world_size": 2}, "the rank is unknown"),
        ({"batch_size": 1, "rank": 1}, "rank is 1, but world_size is 1"),
        ({"max_tokens": 8}, r"row 1, column 'input_ids': 9 tokens.*max_tokens=8"),
        ({"pack": 8}, r"row 1, column 'input_ids': 9 tokens.*pack=8"),
        ({"batch_size": 1, "device": "cpu"}, "return_tensors='np'"),
    ],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Loader(rows_of([2, 9]), FLATTENER, **options)


def test_a_row_beyond_the_buckets_is_refused_at_once():
    collator = fc.DataCollatorWithPadding(TOKENIZER, pad_to_buckets=(4, 8))
    with pytest.raises(ValueError, match=r"row 1.*the largest of pad_to_buckets, 8"):
        Loader(rows_of([2, 9]), collator, max_tokens=100)
