"""Token files, mixtures, balanced ranks and fresh packs."""

import time
from collections import deque
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import pytest

import fastcollate
import workloads
from fastcollate import Loader, TokenRows, mix
from memory import STATUS, in_new_process, with_peak

EOS = 50_256
needs_linux = pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's account of memory")


def log_normal(count, most, median=330):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, count)
    return lengths.clip(1, most).astype(np.int64)


def rows_of(lengths):
    """Rows that take no memory but that of their offsets."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return TokenRows(np.broadcast_to(np.uint16(7), offsets[-1]), offsets)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """100 million uint16 in a mapped file, in log-normal documents."""
    path = tmp_path_factory.mktemp("tokens") / "tokens.bin"
    values = np.random.default_rng(0).integers(0, EOS, 100_000_000, np.uint16)
    ends = np.cumsum(log_normal(400_000, 8192))
    values[ends[ends < len(values)]] = EOS
    values.tofile(path)
    yield np.memmap(path, np.uint16, "r")
    path.unlink()


@pytest.mark.parametrize(("rows", "length"), [(8, 1024), (32, 2048)])
@pytest.mark.parametrize("labels", [False, True])
def test_an_epoch_of_windows(race, tokens, rows, length, labels):
    steps = 1000
    tokens, rng = tokens[: steps * rows * length], np.random.default_rng(0)
    plain = np.asarray(tokens)  # A slice of a `memmap` is slower to make.

    def stacked(numbers):
        slices = [plain[at * length : (at + 1) * length] for at in numbers]
        ids = np.stack(slices, dtype=np.int64)
        if labels:
            return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids.copy()}
        return {"input_ids": ids}

    def by_hand():
        for numbers in rng.permutation(steps * rows).reshape(steps, rows).tolist():
            stacked(numbers)

    collator = fastcollate.DefaultDataCollator("np")
    if labels:
        collator = fastcollate.DataCollatorForLanguageModeling(
            workloads.tokenizer(), mlm=False, return_tensors="np", keep_eos=True
        )
    loader = Loader(TokenRows.windows(tokens, length), collator, batch_size=rows, shuffle=True)
    np.testing.assert_equal(dict(next(iter(loader))), stacked(next(iter(loader.batch_sampler))))
    race(
        f"an epoch of windows, {rows} × {length}, {'causal LM' if labels else 'the ids alone'}",
        {"fastcollate": partial(deque, loader, maxlen=0), "NumPy by hand": by_hand},
        {"NumPy by hand": 1.2 if labels else 1},
        per=steps,
        rounds=7,
    )


def test_finding_documents(race, tokens):
    rows, ends = TokenRows.split(tokens, EOS), np.flatnonzero(tokens == EOS)
    assert [len(row["input_ids"]) for row in rows[:1000]] == np.diff(
        ends[:1000], prepend=-1
    ).tolist()
    assert len(rows) == len(ends) + 1
    contenders = {
        "fastcollate": partial(TokenRows.split, tokens, EOS),
        "np.flatnonzero": lambda: np.flatnonzero(tokens == EOS),
    }
    race("the documents of 100M tokens", contenders, {"np.flatnonzero": 1}, rounds=7)


def split_file(path):
    values, start = np.memmap(path, np.uint8, "r"), time.perf_counter()
    rows, peak = with_peak(lambda: TokenRows.split(values, 1))
    seconds = time.perf_counter() - start
    for data in (rows, TokenRows.windows(values, 3)):
        batch = fastcollate.DefaultDataCollator("np")(data.__getitems__([len(data) - 1]))
        assert batch.input_ids.tolist() == [[7, 8, 1]]
    return len(rows), seconds, peak


@needs_linux
def test_a_file_of_more_than_four_billion_tokens(tabulate, tmp_path):
    path, count = tmp_path / "tokens.bin", 4_500_000_000
    values = np.memmap(path, np.uint8, "w+", shape=count)
    values[999_999::1_000_000] = 1
    values[-4:] = [1, 7, 8, 1]
    del values
    rows, seconds, peak = in_new_process(split_file, path)
    path.unlink()
    assert rows == 4_501
    cells = {"Time": f"{seconds:.1f} s", "Peak": f"{peak / 1e6:.1f} MB"}
    tabulate("TokenRows.split", f"{count:,} uint8 in a sparse file", cells)


def test_opening_a_thousand_shards(race, tmp_path):
    """datatrove's, of 1,000 documents each. The peer reads their indexes and nothing else."""
    ends = np.arange(1, 1001, dtype=np.uint64) * 10
    for number in range(1000):
        np.full(10_000, number, np.uint16).tofile(tmp_path / f"{number:04}.ds")
        ends.tofile(tmp_path / f"{number:04}.ds.index")

    def read_indexes():
        return [np.fromfile(path, np.uint64) for path in sorted(tmp_path.glob("*.index"))]

    rows = TokenRows.from_files(tmp_path / "*.ds")
    assert len(rows) == sum(map(len, read_indexes()))
    assert rows[-1]["input_ids"].tolist() == [999] * 10
    contenders = {
        "fastcollate": partial(TokenRows.from_files, tmp_path / "*.ds"),
        "reading the indexes": read_indexes,
    }
    race("opening 1,000 shards", contenders, rounds=5)


def test_building_a_mixture(race):
    """Ours draws its rows only in a loader, so that is timed too, up to its first batch."""
    parts = [
        datasets.Dataset(
            pa.table({"input_ids": pa.array(np.full(count, number)[:, None].tolist())})
        )
        for number, count in enumerate([300_000, 700_000])
    ]

    def ours():
        mixture = mix(parts, [0.3, 0.7])
        collator = fastcollate.DefaultDataCollator("np")
        return next(iter(Loader(mixture, collator, batch_size=1000, shuffle=True))).input_ids

    def theirs():
        return datasets.interleave_datasets(parts, [0.3, 0.7], seed=0)[:1000]["input_ids"]

    assert abs(np.mean(ours()) - 0.7) < 0.01
    assert abs(np.mean(theirs()) - 0.7) < 0.05
    contenders = {"fastcollate": ours, "interleave_datasets": theirs}
    race(
        "a mixture of 1M rows, to its first batch",
        contenders,
        {"interleave_datasets": 10},
        rounds=3,
    )


@pytest.mark.parametrize("ranks", [8, 64, 1024])
@pytest.mark.parametrize("balance", [False, True])
def test_the_slowest_rank(tabulate, ranks, balance):
    """A batch costs rows × width². The figure is the slowest ranks' cost over the mean ranks'."""
    lengths = log_normal(1_000_000, 8192)
    options = {"max_tokens": 16_384, "shuffle": True, "rank": 0, "world_size": ranks}
    sampler = Loader(rows_of(lengths), list, balance=balance, **options)._sampler
    # Every rank makes this same plan, and takes its own column of it.
    plan = sampler.plan(sampler.position)
    assert [plan[at].tolist() for at in range(0, len(plan), ranks)] == list(sampler)
    costs = (plan.reduced(np.maximum, lengths) ** 2 * np.diff(plan.offsets)).reshape(-1, ranks)
    ratio = costs.max(axis=1).sum() / costs.mean(axis=1).sum()
    tabulate("the slowest rank over the mean", f"{ranks} ranks", {f"{balance=}": f"{ratio:.3f}"})


@pytest.mark.parametrize("repack", [False, True])
def test_packs_that_come_again(tabulate, repack):
    rows = rows_of(log_normal(1000, 4096))
    sampler = Loader(rows, list, pack=4096, shuffle=True, repack=repack).batch_sampler
    epochs = [set(map(frozenset, sampler)) for _ in range(11)]
    again = np.mean([len(epochs[n] & epochs[n + 1]) / len(epochs[n]) for n in range(10)])
    cells = {"Packs": str(len(sampler)), "Again in the next epoch": f"{again:.1%}"}
    tabulate("packs of 1,000 rows", f"{repack=}", cells)


PLANS = {
    "batch_size": {"batch_size": 64},
    "max_tokens": {"max_tokens": 16_384},
    "max_tokens, balance": {"max_tokens": 16_384, "balance": True},
    "pack": {"pack": 8192},
    "pack, repack": {"pack": 8192, "repack": True},
    "max_tokens, a mixture by tokens": {"max_tokens": 16_384},
}


def plan(name, count):
    rows = rows_of(log_normal(count, 8192))

    def begin():
        halves = [rows[: count // 2], rows[count // 2 :]]
        data = mix(halves, [1, 1], by="tokens") if "mixture" in name else rows
        return Loader(data, list, shuffle=True, rank=0, world_size=8, **PLANS[name])

    start = time.perf_counter()
    loader, peak = with_peak(begin)
    seconds = time.perf_counter() - start
    assert len(next(iter(loader))) > 0
    return seconds, peak


@needs_linux
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("count", [1_000_000, 10_000_000, 100_000_000])
def test_planning_an_epoch(tabulate, name, count):
    seconds, peak = in_new_process(plan, name, count)
    cells = {f"{count // 10**6}M rows": f"{seconds:.2f} s, {peak / count:.0f} bytes a row"}
    tabulate("planning a shuffled epoch for 8 ranks", name, cells)
