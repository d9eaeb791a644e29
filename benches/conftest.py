"""Times contenders side by side, and prints each one's ratio to fastcollate."""

import gc
import statistics
import time
from pathlib import Path

import pytest

OURS = "fastcollate"
_races = []


def pytest_addoption(parser):
    parser.addoption("--chart", type=Path, help="draw test_collators.py's results into this file")


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    import torch

    torch.set_num_threads(1)


def _seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


@pytest.fixture
def race(benchmark):
    """`race(title, {name: call}, targets={name: ratio})`. One name must be "fastcollate".

    Every round times each contender in turn, so that a busy spell of the machine hits them all. A
    time is the median over the rounds, divided by `per`. pytest-benchmark records ours.
    """

    def run(title, contenders, targets=None, per=1, rounds=15):
        gc.collect()
        gc.freeze()
        repeats = {}
        for name, call in contenders.items():
            call()
            repeats[name] = max(1, round(0.02 / _seconds(call, 1)))
        samples = {name: [] for name in contenders}

        def time_all():
            for name, call in contenders.items():
                samples[name].append(_seconds(call, repeats[name]) / per)

        benchmark.pedantic(contenders[OURS], setup=time_all, rounds=rounds)
        gc.unfreeze()
        times = {name: statistics.median(values) for name, values in samples.items()}
        benchmark.extra_info.update(times)
        _races.append((title, times, targets or {}))

    return run


def pytest_terminal_summary(terminalreporter, config):
    if _races:
        terminalreporter.section("time per batch, and as a multiple of fastcollate's")
    for title, times, targets in _races:
        terminalreporter.line(title)
        for name, seconds in times.items():
            ratio = seconds / times[OURS]
            line = f"    {name:32} {seconds * 1e6:12,.1f} µs {ratio:9.2f}×"
            if name in targets:
                verdict = "met" if ratio >= targets[name] else "MISSED"
                line += f"   target {targets[name]:.3g}×: {verdict}"
            terminalreporter.line(line)
    if path := config.getoption("--chart"):
        import chart

        chart.draw({title: times for title, times, _ in _races}, path)
