import array
import pickle
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcollate import plan_packing


def naive_best_fit_decreasing(lengths, capacity):
    spaces = []
    for length in sorted(lengths, reverse=True):
        if fitting := [space for space in spaces if space >= length]:
            spaces[spaces.index(min(fitting))] -= length
        else:
            spaces.append(capacity - length)
    return len(spaces)


def as_lists(plan):
    return [pack.tolist() for pack in plan]


@st.composite
def problems(draw):
    capacity = draw(st.sampled_from([1, 2, 10, 64, 2048, 2**31 - 1]))
    shortest, longest = sorted(draw(st.integers(0, capacity)) for _ in range(2))
    runs = st.tuples(st.integers(shortest, longest), st.sampled_from([1, 1, 2, 9]))
    lengths = [length for length, rows in draw(st.lists(runs, max_size=40)) for _ in range(rows)]
    return draw(st.permutations(lengths)), capacity


@settings(max_examples=300, derandomize=True, deadline=None)
@given(problems())
def test_every_row_is_placed_once_in_no_more_packs_than_best_fit_decreasing(problem):
    lengths, capacity = problem
    plan = plan_packing(lengths, capacity)
    packs = as_lists(plan)
    assert sorted(row for pack in packs for row in pack) == list(range(len(lengths)))
    assert all(pack and sum(lengths[row] for row in pack) <= capacity for pack in packs)
    assert len(plan) == len(packs) <= naive_best_fit_decreasing(lengths, capacity)
    assert packs == [plan.indices[a:b].tolist() for a, b in pairwise(plan.offsets)]
    assert as_lists(plan_packing(lengths, capacity)) == packs


def test_a_plan_has_int64_arrays_and_an_efficiency():
    plan = pickle.loads(pickle.dumps(plan_packing([5, 3, 4, 2], 8)))
    assert as_lists(plan) == [[0, 1], [2, 3]]
    assert plan.indices.dtype == plan.offsets.dtype == np.int64
    assert plan.efficiency == 14 / 16


def test_no_rows_give_no_packs():
    plan = plan_packing([], 8)
    assert (len(plan), list(plan), plan.offsets.tolist(), plan.efficiency) == (0, [], [0], 1.0)


def test_empty_rows_take_no_pack_of_their_own():
    assert as_lists(plan_packing([0, 4, 0], 4)) == [[1, 0, 2]]
    assert as_lists(plan_packing([0, 0], 4)) == [[0, 1]]


def test_middling_lengths_take_two_percent_fewer_packs_than_best_fit_decreasing():
    lengths = np.random.default_rng(0).integers(300, 1101, 5000).tolist()
    assert len(plan_packing(lengths, 2048)) <= 0.98 * naive_best_fit_decreasing(lengths, 2048)


def test_a_window_of_log_normal_rows_fills_99_percent():
    lengths = np.random.default_rng(0).lognormal(5.8, 0.8, 10_000).clip(1, 2048).astype(int)
    assert plan_packing(lengths, 2048).efficiency > 0.99


def test_packs_are_not_sorted_by_length_and_follow_the_order_of_the_rows():
    lengths = np.random.default_rng(0).integers(1, 129, 50_000)
    plan = plan_packing(lengths, 256)
    for tenth in np.array_split(np.arange(len(lengths)), 10):
        rows = plan.indices[tenth]
        assert lengths[rows].mean() == pytest.approx(lengths.mean(), rel=0.05)
        assert rows.mean() == pytest.approx(tenth.mean(), abs=1000)


LENGTHS = [5, 3, 0, 4, 2, 8, 1]


@pytest.mark.parametrize(
    "lengths",
    [
        tuple(LENGTHS),
        array.array("H", LENGTHS),
        [np.uint8(length) for length in LENGTHS],
        [float(length) for length in LENGTHS],
        *(np.array(LENGTHS, dtype) for dtype in ["i1", "u2", ">i4", ">i8", "u8", "f2", "f8", "O"]),
        np.repeat(LENGTHS, 2)[::2],
        np.array(LENGTHS[::-1])[::-1],
        np.frombuffer(b"\0" + np.array(LENGTHS, np.int64).tobytes(), np.int64, offset=1),
    ],
)
def test_other_containers_give_the_same_plan(lengths):
    assert as_lists(plan_packing(lengths, np.int32(8))) == as_lists(plan_packing(LENGTHS, 8))


@pytest.mark.parametrize(("module", "make"), [("torch", "tensor"), ("pyarrow", "array")])
def test_other_libraries_arrays_give_the_same_plan(module, make):
    lengths = getattr(pytest.importorskip(module), make)(LENGTHS)
    assert as_lists(plan_packing(lengths, 8)) == as_lists(plan_packing(LENGTHS, 8))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, -2], "row 1: the length -2 is negative"),
        (np.array([1, -2]), "row 1: the length -2 is negative"),
        ([1, 2, 9], "row 2: the length 9 is above the capacity 8"),
        (np.array([1, 2**32 + 1]), "row 1: the length 4294967297 is above the capacity 8"),
        (np.array([1, 2**64 - 1], np.uint64), "row 1: found 18446744073709551615"),
        ([1, 2**70], "row 1: found 1180591620717411303424"),
        (np.array([1, 2.5]), r"row 1: found 2\.5"),
        (np.array([1, np.nan]), "row 1: found nan"),
        (np.ma.array([1, 2], mask=[0, 1]), "row 1: found None"),
        ([1, "2"], "row 1: found '2'"),
        ([[1, 2]], r"row 0: found \[1, 2\]"),
        (np.ones((2, 2), int), r"shape \(2, 2\)"),
        ({1, 2}, "is a set"),
        (iter([1, 2]), "is a list_iterator"),
        (range(2**40), "more than one plan holds"),
    ],
)
def test_a_bad_length_is_named(lengths, message):
    with pytest.raises(ValueError, match=message):
        plan_packing(lengths, 8)


@pytest.mark.parametrize("capacity", [0, -1, 2**31, 2**70, 8.5, None, "8"])
def test_a_bad_capacity_is_named(capacity):
    with pytest.raises(ValueError, match=f"capacity must be .*, not {capacity!r}"):
        plan_packing([1], capacity)


@pytest.mark.exhausts_memory
@pytest.mark.skipif(sys.platform != "linux", reason="limits the memory as Linux does")
def test_the_largest_capacity_needs_little_memory_and_no_other_library():
    script = """
import resource, sys
from fastcollate import plan_packing
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**26,) * 2)
print(len(plan_packing([2**31 - 1, 2**30, 2**30 - 1, 5], 2**31 - 1)))
print({"pyarrow", "datasets", "torch"} & set(sys.modules))
try:
    plan_packing(range(2**30), 2**31 - 1)
except MemoryError:
    print("MemoryError")
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["3", "set()", "MemoryError"]
