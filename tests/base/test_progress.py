"""Long work draws a bar, under the switch of `datasets`."""

import re
import subprocess
import sys

import datasets
import pyarrow as pa
import pytest

from fastcollate import Loader, cached, mix, pack_dataset
from fastcollate.base import progress

ROWS = [{"input_ids": [7] * (1 + n % 5)} for n in range(2_000)]
COLUMNS = {"input_ids": [row["input_ids"] for row in ROWS]}


def caching(build):
    return lambda folder: cached(folder, build, 1)


WORK = {
    "rows": (caching(lambda: ROWS), r"Caching: 100%.* 2000/2000"),
    "columns": (caching(lambda: COLUMNS), r"Caching: 100%.* 2000/2000"),
    "a generator": (caching(lambda: (row for row in ROWS)), r"Caching: 2000 rows"),
    "a table": (caching(lambda: pa.table(COLUMNS)), r"Writing the cache: 100%.* 2000/2000"),
    "a dataset": (
        caching(lambda: datasets.Dataset.from_dict(COLUMNS)),
        r"(?s)Writing the cache: 100%.* 2000/2000.*Checking the cache: 100%",
    ),
    "lengths": (lambda _: Loader(ROWS, list, pack=8), r"Measuring lengths: 100%.* 2000/2000"),
    "a mixture": (lambda _: len(mix([ROWS], [1], by="tokens")), r"Measuring lengths: 100%"),
    "packs": (
        lambda _: pack_dataset(datasets.Dataset.from_dict(COLUMNS), 6),
        r"Packing: 100%.* 1000/1000",
    ),
}


@pytest.fixture
def switch():
    was_on = not datasets.utils.are_progress_bars_disabled()
    datasets.enable_progress_bars()
    yield
    (datasets.enable_progress_bars if was_on else datasets.disable_progress_bars)()


@pytest.mark.usefixtures("switch")
@pytest.mark.parametrize("name", WORK)
def test_long_work_shows_a_bar_unless_they_are_off(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    work, expected = WORK[name]
    work(tmp_path / "on")
    assert re.search(expected, capsys.readouterr().err)
    datasets.disable_progress_bars()
    work(tmp_path / "off")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "setup",
    ["progress._QUIET_SECONDS = 1e9", "progress._QUIET_SECONDS = 0; modules['datasets'] = None"],
)
def test_quick_work_and_work_without_datasets_draw_nothing(setup):
    script = f"""
from sys import modules
from fastcollate.base import progress
from fastcollate import Loader
{setup}
assert len(Loader([[7], [8]], list, pack=1)) == 2 and not modules.get("datasets")
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr
        == b""
    )
