"""What holds for the package wherever it is installed, and whatever is beside it."""

import subprocess
import sys

import pytest

from reference import IS_FREE_THREADED


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


@pytest.mark.skipif(not IS_FREE_THREADED, reason="needs a free-threaded build")
def test_the_gil_stays_disabled(monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    result = run("import sys, fastcollate; fastcollate.pad([[1]]); print(sys._is_gil_enabled())")
    assert (result.stdout, result.stderr) == ("False\n", "")
