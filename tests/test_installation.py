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


@pytest.mark.parametrize(
    ("package", "code"),
    [
        ("datasets", "fc.zero_copy([])"),
        ("datasets", "fc.pack_dataset([], 8)"),
        ("filelock", "fc.cached('unused', list, 0)"),
        ("pyarrow", "fc.cached('unused', list, 0)"),
        ("ray", "import fastcollate.ray"),
        ("tensorflow", "fc.Loader([{}], list, batch_size=1).to_tf_dataset()"),
        ("torch", "fc.Loader([{}], list, batch_size=1, device='cpu')"),
    ],
)
def test_a_feature_names_the_package_that_it_lacks(package, code):
    result = run(f"import sys; sys.modules[{package!r}] = None; import fastcollate as fc\n{code}")
    kind, _, message = result.stderr.splitlines()[-1].partition(": ")
    assert kind in ("ImportError", "ModuleNotFoundError")
    assert package in message
