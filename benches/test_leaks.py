"""The memory that a million calls leave behind."""

import gc
import sys
from pathlib import Path

import pytest

from robustness.calls import Calls


def resident_kib():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_calls_leak_nothing(capsys):
    calls = Calls()
    per_round = calls.run(100)[0] // 100
    gc.collect()
    memory, blocks = resident_kib(), sys.getallocatedblocks()
    made, failed = calls.run(-(-1_000_000 // per_round))
    gc.collect()
    memory, blocks = resident_kib() - memory, sys.getallocatedblocks() - blocks
    with capsys.disabled():
        print(f"\n{made:,} calls, {failed:,} failing: {memory:+} KiB resident, {blocks:+} objects")
    # The least that can leak, 16 bytes, would be 15 MiB on every call.
    assert memory < 1024
    assert blocks < 1000
