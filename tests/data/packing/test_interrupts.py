"""Ctrl-C stops long work. A timer in a child process stands for the user, with Ctrl-C's handler."""

import signal
import subprocess
import sys

import pytest

from fastcollate import plan_packing

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")

PRELUDE = """
import signal, sys
import numpy as np
from fastcollate import pack_dataset, plan_packing

signal.signal(signal.SIGPROF, signal.default_int_handler)

def interrupted(work, native):
    '''What befell each call of `native`. The signal comes soon after the first one starts.'''
    events = []

    def watch(frame, event, function):
        if event.startswith("c_") and function.__name__ == native:
            if not events:
                signal.setitimer(signal.ITIMER_PROF, 0.01)
            events.append(event)

    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt:
        return events
    finally:
        sys.setprofile(None)
    raise AssertionError("the work ran to its end")
"""


def run(script, *arguments):
    subprocess.run([sys.executable, "-c", PRELUDE + script, *arguments], check=True, timeout=600)


@pytest.mark.slow
def test_planning_stops_inside_the_native_call():
    run("""
rng = np.random.default_rng(0)
for lengths, capacity in [
    (rng.integers(2**28, 2**30, 4_000_000), 2**31 - 1),
    (np.tile(rng.integers(1, 2048, 100_000), 300), 2048),
    (range(10**8), 2**31 - 1),
]:
    events = interrupted(lambda: plan_packing(lengths, capacity), "plan_packs")
    assert events == ["c_call", "c_exception"], events
assert len(plan_packing([5, 3, 4, 2], 8)) == 2
""")


@pytest.mark.slow
def test_packing_stops_early_and_leaves_no_file(tmp_path):
    pytest.importorskip("datasets")
    script = """
import itertools, pathlib
import datasets, pyarrow as pa

folder = pathlib.Path(sys.argv[1])
row = pa.ListArray.from_arrays([0, 2**20], np.arange(2**20))
in_memory = datasets.Dataset(pa.table({"input_ids": row}), fingerprint="row")
in_memory.save_to_disk(folder)
files = set(folder.iterdir())

# 256 copies of the row take 2 GiB, which is 16 record batches in memory and more on disk.
for dataset in (in_memory, datasets.load_from_disk(folder)):
    rows = dataset.select([0] * 256)
    native, most = ("reserve_space", 32) if dataset.cache_files else ("take_tokens", 4)
    events = interrupted(lambda: pack_dataset(rows, 2048, "wrapped"), native)
    assert events.count("c_call") <= most, events
    assert set(folder.iterdir()) == files

rows = in_memory.select([0] * 100)
for strategy in ("bfd_split", "wrapped"):
    events = interrupted(lambda: pack_dataset(rows, 1, strategy), "plan_pieces")
    assert events == ["c_call", "c_exception"], events

endless = lambda: itertools.repeat({"input_ids": [1, 2]})
for features in (None, in_memory.features):
    stream = datasets.IterableDataset.from_generator(endless, features)
    packs = pack_dataset(stream, 4, map_kwargs={"batch_size": 100})
    interrupted(lambda: all(packs), "plan_pieces")
    assert next(iter(packs))["input_ids"] == [1, 2, 1, 2]
"""
    run(script, tmp_path)


def test_an_interrupt_while_a_length_converts_itself_is_not_swallowed():
    class Length:
        def __index__(self):
            raise KeyboardInterrupt

        def __int__(self):
            return 1

    with pytest.raises(KeyboardInterrupt):
        plan_packing([Length()], 8)
