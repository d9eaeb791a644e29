"""Saved Loader states hold a checksum of their plan, so the planner's answers may never change."""

import hashlib

import numpy as np
import pytest

from fastcollate import _native, plan_packing


def drawn(rows, shortest, longest, seed=0):
    """Independent of NumPy's generators, whose streams may change."""
    noise = np.frombuffer(hashlib.shake_128(bytes([seed])).digest(4 * rows), "<u4")
    return shortest + noise.astype(np.int64) % (longest - shortest + 1)


def skewed(rows, longest):
    return drawn(rows, 0, longest, 1) * drawn(rows, 0, longest, 2) // longest


def digest(arrays):
    values = np.concatenate([np.append(len(array), array.astype("<i8")) for array in arrays])
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("lengths", "capacity", "packs", "expected"),
    [
        pytest.param(
            skewed(300_000, 2048), 2048, 74881, "cef527828b773ae2", id="skewed, with empty rows"
        ),
        pytest.param(drawn(300_000, 300, 1100), 2048, 102692, "8babeba62f87a9fe", id="middling"),
        pytest.param(drawn(300_000, 1, 20), 2048, 1541, "9ce850056d1cc578", id="short"),
        pytest.param(
            drawn(20_000, 1, 512), 512, 10107, "ee693f9b07d5100b", id="up to the capacity"
        ),
        pytest.param(
            drawn(500, 900, 3000), 8192, 120, "cd20ece8fa527d5d", id="fewer rows than lengths"
        ),
        pytest.param(
            drawn(100_000, 2**28, 2**30), 2**31 - 1, 31396, "cefa39b26dc7ecb6", id="all distinct"
        ),
        pytest.param(
            drawn(50_000, 1, 30_000), 2**24, 45, "bdafb4b609a4cd8b", id="many lengths in a pack"
        ),
    ],
)
def test_a_large_plan_is_the_known_one(lengths, capacity, packs, expected):
    plan = plan_packing(lengths, capacity)
    assert (len(plan), digest([plan.indices, plan.offsets])) == (packs, expected)


def test_small_plans_in_bands_of_every_width_are_the_known_ones():
    arrays = []
    for seed in range(250):
        for capacity in (1, 7, 30, 100, 512, 4096, 2**31 - 1):
            shortest, longest = sorted(drawn(2, 0, capacity, seed))
            for shrink in (1, 3):
                lengths = drawn(seed, shortest // shrink, longest // shrink, seed)
                plan = plan_packing(lengths, capacity)
                arrays += [plan.indices, plan.offsets]
    assert digest(arrays) == "c72de4822d5c7075"


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("bfd", "c8e14f26ed89b54f"),
        ("bfd_split", "af97e8d0b471ba3c"),
        ("wrapped", "1b08b2b6dbe25bf2"),
    ],
)
def test_the_pieces_of_a_dataset_are_the_known_ones(strategy, expected):
    """Cache files and the states of packed streams rely on these."""
    lengths = skewed(100_000, 1500).astype(np.uint64)
    assert digest(_native.plan_pieces(lengths, 512, strategy)) == expected
