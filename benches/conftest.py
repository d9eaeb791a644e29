"""Times contenders side by side, and prints each one's ratio to fastcollate."""

import gc
import statistics
import time
from pathlib import Path

import pytest

OURS = "fastcollate"
_races = []
_tables = {}


def pytest_addoption(parser):
    parser.addoption("--charts", type=Path, help="draw the README's charts into this folder")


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
def time_in_turn(benchmark):
    """`time_in_turn({name: call})` gives each call's seconds. One name must be "fastcollate".

    Every round times each contender in turn, so that a busy spell of the machine hits them all. A
    time is the median over the rounds, divided by `per`. pytest-benchmark records ours.
    """

    def run(contenders, per=1, rounds=15):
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
        return times

    return run


@pytest.fixture
def race(time_in_turn):
    """`race(title, {name: call}, targets={name: ratio})` prints each call's ratio to ours."""

    def run(title, contenders, targets=None, **options):
        _races.append((title, time_in_turn(contenders, **options), targets or {}))

    return run


@pytest.fixture
def tabulate():
    """`tabulate(title, line, {heading: text})` adds cells to a table that is printed at the end."""

    def add(title, line, cells):
        _tables.setdefault(title, {}).setdefault(line, {}).update(cells)

    return add


def _markdown(lines):
    headings = list(dict.fromkeys(heading for cells in lines.values() for heading in cells))
    table = [["Work", *headings]]
    table += [[line, *(cells.get(name, "") for name in headings)] for line, cells in lines.items()]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in table]


def pytest_terminal_summary(terminalreporter, config):
    for title, lines in _tables.items():
        terminalreporter.section(title)
        terminalreporter.line("\n".join(_markdown(lines)))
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
    if folder := config.getoption("--charts"):
        import chart

        if _races:
            times = {title: times for title, times, _ in _races}
            chart.draw_collation(times, folder / "collation.svg")
        if steps := _tables.get("training steps on cpu"):
            chart.draw_training(steps, folder / "training.svg")
