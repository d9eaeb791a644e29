"""Wherever memory runs out, the result is a MemoryError and the process lives."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits the memory as Linux does")

PRELUDE = """
import resource
import numpy as np
from fastcollate import _native, plan_packing

def within(spare_bytes, work):
    '''The result, or None if that much more memory is too little.'''
    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare_bytes, before[1]))
    try:
        return work()
    except MemoryError:
        return None
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
"""


def run(script):
    # glibc then hands freed blocks back, and has none in reserve beyond the limit.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-c", PRELUDE + script]
    subprocess.run(command, check=True, timeout=600, env=environment)


@pytest.mark.slow
@pytest.mark.exhausts_memory
def test_planning_may_run_out_at_any_stage():
    run("""
rng = np.random.default_rng(0)
distinct, common = rng.integers(2**28, 2**30, 60_000), rng.integers(300, 1100, 200_000)
for work in [
    lambda: plan_packing(distinct + 2**30 - 1, 2**31 - 1).indices,
    lambda: plan_packing(distinct, 2**31 - 1).indices,
    lambda: plan_packing(common, 2048).indices,
    lambda: _native.plan_pieces(common.view(np.uint64), 1000, "bfd_split")[0],
]:
    # First without a limit: glibc aborts if it can't allocate a library's thread-local data.
    expected, spare = work(), 2**18
    while (found := within(spare, work)) is None:
        spare += 2**18
    assert spare > 2**20 and np.array_equal(found, expected)
""")


@pytest.mark.exhausts_memory
def test_copying_values_of_any_type_may_run_out():
    pytest.importorskip("pyarrow")
    run("""
import pyarrow as pa

for value in ("a" * 2**20, [7] * 2**17, ["a" * 2**10] * 2**10, {"bytes": b"a" * 2**20}):
    column = _native.ArrowColumn(pa.table({"value": [value]}))
    assert within(2**24, lambda: column.take_rows(np.zeros(100, np.int64))) is None
    assert pa.array(column.take_rows(np.int64([0]))).to_pylist() == [value]

column = _native.ArrowColumn(pa.table({"ids": [[7] * 2**17]}))
pieces = np.zeros(100, np.int64), np.zeros(100, np.uint64), np.full(100, 2**17, np.uint32)
assert within(2**24, lambda: column.take_tokens(*pieces)) is None
assert within(2**24, lambda: _native.pack_positions(pieces[2])) is None
""")
