"""Calls, failing ones among them, keep no reference and no object."""

import gc
import sys

import numpy as np
import pytest

from robustness.calls import Calls
from robustness.capped import capped
from robustness.collators import make


@capped(20)
def test_calls_leak_no_references_and_no_objects(rounds):
    """A leak on any one path grows with every round. The interpreter's caches do not."""
    calls = Calls()
    counts = np.zeros((4, 1 + len(calls.watched)), int)
    for sample in counts:
        calls.run(rounds)
        gc.collect()
        # The cache of attributes holds the name of each recent lookup.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        sample[:] = sys.getallocatedblocks(), *map(sys.getrefcount, calls.watched)
    blocks, references = np.diff(counts[:, 0]), counts[-1, 1:] - counts[-2, 1:]
    assert blocks.min() < rounds, blocks
    # A count that falls would free its object some day.
    changes = zip(calls.watched, references, strict=True)
    leaks = [(what, count) for what, count in changes if abs(count) >= rounds]
    assert not leaks, leaks


def test_arrow_buffers_are_released_after_good_and_failing_calls():
    pa = pytest.importorskip("pyarrow")
    gc.collect()
    before, collate = pa.total_allocated_bytes(), make("padding")
    collate(pa.table({"input_ids": [[7] * 1000]}))
    with pytest.raises(ValueError, match="None"):
        collate(pa.table({"input_ids": [[7, None] * 1000]}))
    gc.collect()
    assert pa.total_allocated_bytes() == before
