"""Steps whose batches cost alike, and packs that change from epoch to epoch."""

import numpy as np
import pytest

from fastcollate import Loader, TokenRows


def log_normal(count, longest=4096):
    lengths = np.random.default_rng(0).lognormal(5.5, 1, count).clip(1, longest).astype(int)
    return TokenRows(np.zeros(lengths.sum(), np.uint8), np.cumsum([0, *lengths])), lengths


def steps(rows, ranks, **options):
    loaders = [Loader(rows, list, rank=n, world_size=ranks, **options) for n in range(ranks)]
    return list(zip(*(loader.batch_sampler for loader in loaders), strict=True))


COSTS = {
    "max_tokens": lambda lengths: len(lengths) * lengths.max() ** 2,
    "pack": lambda lengths: (lengths**2).sum(),
}


@pytest.mark.parametrize("limit", COSTS)
def test_the_slowest_of_eight_ranks_is_near_the_mean_and_the_steps_stay_shuffled(limit):
    rows, lengths = log_normal(30_000)
    plain, balanced = (
        steps(rows, 8, shuffle=True, balance=balance, **{limit: 8192}) for balance in (False, True)
    )
    assert sorted(b for step in plain for b in step) == sorted(b for step in balanced for b in step)
    before, after = (
        np.array([[COSTS[limit](lengths[batch]) for batch in step] for step in one])
        for one in (plain, balanced)
    )
    assert before.max(1).sum() / before.mean(1).sum() > 1.5
    assert after.max(1).sum() / after.mean(1).sum() < 1.1
    assert abs(np.corrcoef(after.mean(1).argsort().argsort(), range(len(after)))[0, 1]) < 0.25
    assert np.ptp(after.sum(0)) < 0.03 * after.sum(0).mean()


def test_balance_drops_the_batches_that_drop_last_would():
    rows, _ = log_normal(500)
    plain, balanced = (
        steps(rows, 8, max_tokens=4096, shuffle=True, drop_last=True, balance=balance)
        for balance in (False, True)
    )
    assert sorted(b for step in plain for b in step) == sorted(b for step in balanced for b in step)


@pytest.mark.parametrize("count", [1000, 40_000])
def test_repack_gives_other_packs_and_no_more_of_them(count):
    rows, lengths = log_normal(count)
    plain, fresh = (Loader(rows, list, pack=4096, shuffle=True, repack=r) for r in (False, True))
    epochs = [set(map(frozenset, fresh.batch_sampler)) for _ in range(3)]
    for packs, following in zip(epochs, epochs[1:] + epochs[:1], strict=True):
        assert len(packs) == len(fresh) == len(plain)
        assert sorted(row for pack in packs for row in pack) == list(range(count))
        assert max(lengths[list(pack)].sum() for pack in packs) <= 4096
        assert len(packs & following) < 0.05 * len(packs)


def test_repack_serves_a_stream():
    rows, _ = log_normal(1000)
    numbered = [{"input_ids": row["input_ids"], "n": n} for n, row in enumerate(rows)]

    class Stream:
        def __iter__(self):
            return iter(numbered)

    def pack(rows):
        return frozenset(row["n"] for row in rows)

    loader = Loader(Stream(), pack, pack=4096, shuffle=True, repack=True)
    first, second = set(loader), set(loader)
    assert len(first & second) < 0.05 * len(first)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[7]], {"batch_size": 1, "balance": True}, "needs max_tokens or pack"),
        ([[7]], {"pack": 4, "repack": True}, "needs pack and shuffle=True"),
        ([[7]], {"max_tokens": 4, "repack": True, "shuffle": True}, "needs pack"),
        ([[7]], {"pack": 4, "balance": "yes"}, "balance"),
        (iter([[7]]), {"pack": 4, "balance": True}, "can't serve a stream"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(data, list, **options)
