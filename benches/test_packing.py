"""The planner and `pack_dataset` against their peers.

Set FASTCOLLATE_HISTOGRAM to a JSON file `{"counts": [...]}`, where `counts[i]` is the number of
rows of length `i + 1`, to also plan lengths drawn from it.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fastcollate
from packing_workloads import CAPACITY, draw_lengths, tokenized

pytestmark = pytest.mark.filterwarnings("ignore:pack_dataset")
SIZES = {"fastcollate": 1_000_000, "fastcollate, 10M rows": 10_000_000}


def problem(name, rows=1_000_000):
    if name != "histogram":
        return np.minimum(draw_lengths(name, rows), CAPACITY), CAPACITY
    if not (path := os.environ.get("FASTCOLLATE_HISTOGRAM")):
        pytest.skip("FASTCOLLATE_HISTOGRAM is not set")
    counts = np.array(json.loads(Path(path).read_text())["counts"])
    return np.random.default_rng(0).choice(len(counts), rows, p=counts / counts.sum()) + 1, len(
        counts
    )


def check_plan(lengths, capacity, indices, starts):
    assert np.array_equal(np.sort(indices), np.arange(len(lengths)))
    assert np.add.reduceat(lengths[indices], starts).max() <= capacity


@pytest.fixture
def folder():
    """Unlike `tmp_path`, it is deleted at once: the files take gigabytes."""
    with tempfile.TemporaryDirectory() as name:
        yield name


@pytest.fixture
def report(capsys):
    """Prints a figure that is not a time, and so has no place in the table."""

    def show(line):
        with capsys.disabled():
            print(f"\n{line}")

    return show


def peak_megabytes(*arguments):
    script = Path(__file__).with_name("packing_workloads.py")
    return round(int(subprocess.check_output([sys.executable, script, *map(str, arguments)])) / 1e6)


@pytest.mark.parametrize("name", ["log-normal", "uniform", "histogram"])
def test_planning_a_million_rows(race, report, name):
    lengths, capacity = problem(name)
    # Its strategy is best-fit decreasing, and `pack_flat` returns two arrays, as we do.
    packer = pytest.importorskip("seqpacker").Packer(capacity, strategy="obfd")
    plan = fastcollate.plan_packing(lengths, capacity)
    indices, cuts = packer.pack_flat(lengths)
    check_plan(lengths, capacity, plan.indices, plan.offsets[:-1])
    check_plan(lengths, capacity, indices, np.append(0, cuts))
    theirs = len(cuts) + 1
    assert len(plan) <= theirs * (0.98 if name == "uniform" else 1)
    report(
        f"{name}: {len(plan):,} packs, {plan.efficiency:.2%} full, "
        f"{1 - len(plan) / theirs:.2%} fewer than seqpacker's {theirs:,}"
    )
    contenders = {
        "fastcollate": partial(fastcollate.plan_packing, lengths, capacity),
        "seqpacker": partial(packer.pack_flat, lengths),
    }
    race(f"plan_packing, 1M rows, {name}", contenders, {"seqpacker": 5}, rounds=5)


def test_planning_is_linear(race, report):
    contenders = {}
    for name, rows in SIZES.items():
        lengths, capacity = problem("log-normal", rows)
        contenders[name] = partial(fastcollate.plan_packing, lengths, capacity)
        plan = contenders[name]()
        check_plan(lengths, capacity, plan.indices, plan.offsets[:-1])
        report(f"plan_packing, {rows:,} rows: peak {peak_megabytes('plan', rows)} MB")
    race("plan_packing, 1M rows, against ten times as many", contenders, rounds=3)


def pack_and_delete(pack_dataset, dataset):
    """Deleting the cache file is timed too, or the next round would load it."""
    pack_dataset(dataset, CAPACITY)
    dataset.cleanup_cache_files()


def check_packs(dataset, packed):
    """Each row's first tokens are there, under their own length, beside their labels."""
    lengths = np.minimum(draw_lengths("log-normal", len(dataset)), CAPACITY)
    seen = []
    for batch in packed.data.to_batches(max_chunksize=100):
        ids, labels, pieces = (column.flatten().to_numpy() for column in batch.columns)
        assert batch["input_ids"].value_lengths().to_numpy().max() <= CAPACITY
        # A row's tokens count up from its number.
        starts = np.cumsum(pieces) - pieces
        rows = ids[starts]
        assert np.array_equal(pieces, lengths[rows])
        assert np.array_equal(ids, np.arange(len(ids)) - np.repeat(starts - rows, pieces))
        assert np.array_equal(ids, labels)
        seen.append(rows)
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(dataset)))
    return len(packed)


@pytest.mark.parametrize("place", ["in memory", "on disk"])
def test_packing_100_000_rows(race, report, folder, place):
    directory = [folder] if place == "on disk" else []
    dataset = tokenized(100_000, *directory)
    contenders = {}
    for library in ("fastcollate", "trl"):
        pack_dataset = pytest.importorskip(library).pack_dataset
        packs = check_packs(dataset, pack_dataset(dataset, CAPACITY))
        dataset.cleanup_cache_files()
        peak = peak_megabytes(library, len(dataset), *directory)
        report(f"pack_dataset {place}, {library}: {packs:,} packs, peak {peak} MB")
        contenders[library] = partial(pack_and_delete, pack_dataset, dataset)
    race(f"pack_dataset, 100,000 rows {place}", contenders, {"trl": 10}, rounds=3)


def test_packing_ids_alone_into_fresh_memory(race):
    """Each result is kept, as a user's is, so no call gets the pages that the last one freed."""
    dataset, kept = tokenized(100_000).select_columns("input_ids"), {}

    def pack(library):
        packed = pytest.importorskip(library).pack_dataset(dataset, CAPACITY)
        kept.setdefault(library, []).append(packed)

    contenders = {library: partial(pack, library) for library in ("fastcollate", "trl")}
    race("pack_dataset, 100,000 rows of ids alone, in memory", contenders, {"trl": 10}, rounds=3)
    tokens = np.minimum(draw_lengths("log-normal", len(dataset)), CAPACITY).sum()
    for first, *_ in kept.values():
        assert sum(len(chunk.flatten()) for chunk in first.data["input_ids"].chunks) == tokens


def test_packing_on_disk_is_linear(race, report, folder):
    contenders = {}
    for name, rows in SIZES.items():
        directory = tempfile.mkdtemp(dir=folder)
        dataset = tokenized(rows, directory, "short")
        pieces = fastcollate.pack_dataset(dataset, CAPACITY).data["seq_lengths"]
        found = np.bincount(pieces.combine_chunks().flatten())
        assert np.array_equal(found, np.bincount(draw_lengths("short", rows)))
        del pieces
        dataset.cleanup_cache_files()
        peak = peak_megabytes("fastcollate", rows, directory)
        report(f"pack_dataset, {rows:,} short rows on disk: peak {peak} MB")
        contenders[name] = partial(pack_and_delete, fastcollate.pack_dataset, dataset)
    race("pack_dataset, 1M short rows on disk, against ten times as many", contenders, rounds=1)
