"""One collator in many threads, and forks beside them."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from fastcollate import _native
from robustness.capped import capped, room_for
from robustness.collators import NAMES, as_lists, make, row_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
THREADS = 8


@contextmanager
def switching_every(seconds):
    before = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def in_threads(work):
    barrier = threading.Barrier(THREADS)

    def start(thread):
        barrier.wait()
        return work(thread)

    with switching_every(1e-5), ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


class Yielding:
    """A token that lets other threads run in the middle of a native call."""

    def __index__(self):
        time.sleep(0)
        return 7


@pytest.mark.parametrize("name", NAMES)
def test_eight_threads_share_a_collator(name):
    def rows_of(thread, seven):
        cells = [[seven, *range(10 * thread + 10, 11 * thread + 40)]] * 2
        return [row_for(name, ids) for ids in [*cells, np.full(len(cells[0]), 7)]]

    def work(thread):
        rows = rows_of(thread, Yielding())
        return [shared(rows) for _ in range(10)]

    shared = make(name)
    for thread, batches in enumerate(in_threads(work)):
        assert list(map(as_lists, batches)) == [as_lists(make(name)(rows_of(thread, 7)))] * 10


def test_threads_share_out_a_seeded_stream_with_no_mask_lost_or_repeated():
    rows = [{"input_ids": [Yielding(), *range(10, 300)]}]
    shared, alone = (make("masked", per_example=False) for _ in range(2))
    found = in_threads(lambda _: [shared(rows)["labels"].tobytes() for _ in range(25)])
    expected = [alone(rows)["labels"].tobytes() for _ in range(25 * THREADS)]
    assert sorted(mask for masks in found for mask in masks) == sorted(expected)
    assert shared.state_dict() == alone.state_dict()


@capped("padding", "default", "flattening", "causal", "choices", "sft")
def test_a_thread_may_change_the_rows_that_others_collate(name):
    """Each token is a new object, so that reading one that was freed would show."""
    lists = [[1007] * 50 for _ in range(3)]
    rows, collate = [row_for(name, ids) for ids in lists], make(name)
    collated = []

    def change(ids):
        ids[:] = [int("1007") for _ in range(len(collated) % 2 * 500 + 50)]
        if len(collated) % 5 == 0:
            ids[20] = Yielding()
        rows[0]["other"] = None
        rows.append(row_for(name, ids))
        time.sleep(0)
        del rows[0]["other"], rows[-1]

    def work(thread):
        while len(collated) < 400:
            if thread == 0:
                change(lists[len(collated) % 3])
                continue
            collated.append(time.sleep(0))
            with suppress(ValueError):
                assert set(collate(rows)["input_ids"].flat) <= {0, 7, 1007}

    # Each thread maps a stack and a heap of its own.
    with room_for(1 << 34):
        in_threads(work)


def fork_and_collate(collate, rows):
    if child := os.fork():
        return child
    signal.alarm(20)
    try:
        os._exit(collate(rows)["input_ids"].shape[0] != len(rows))
    finally:
        os._exit(2)


@capped("padding", "flattening", "masked", "spans", "sft")
def test_a_child_forked_while_a_thread_collates_can_collate(name):
    """From the first call on: whatever is set up on first use must not be left half done."""
    collate = make(name, **({"per_example": False} if name in ("masked", "spans") else {}))
    # Python takes its lock from a thread only after a while, so the batch has to be large.
    rows, done = [row_for(name, [7, 8, 9, 10] * 100)] * 2000, threading.Event()

    def work():
        while not done.is_set():
            collate(rows)

    with room_for(1 << 34), switching_every(1e-4):
        thread = threading.Thread(target=work)
        thread.start()
        children = []
        for _ in range(12):
            children.append(fork_and_collate(collate, rows[:1]))
            time.sleep(1e-4)
        done.set()
        thread.join()
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert codes == [0] * 12, codes


def test_a_counter_in_read_only_memory_is_refused():
    with pytest.raises(IndexError, match="no such counter"):
        _native.fetch_add(np.frombuffer(bytes(8), np.uint64), 0)
