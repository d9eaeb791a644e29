"""The plugin behind `--numpy-only`: a test that imports a missing optional package is skipped."""

import contextlib
import platform
from pathlib import Path

import numpy as np
import pytest

OPTIONAL = {
    "accelerate",
    "datasets",
    "filelock",
    "jax",
    "keras",
    "pyarrow",
    "ray",
    "tensorflow",
    "tokenizers",
    "torch",
    "transformers",
    "trl",
}
# These files and folders are never skipped whole, so one new import can't empty the run unseen.
ESSENTIAL = [
    Path(__file__).parent / path
    for path in (
        "collators/test_columns.py",
        "collators/test_containers.py",
        "collators/test_errors.py",
        "collators/test_infilling.py",
        "collators/test_objectives.py",
        "collators/test_pad_functions.py",
        "collators/test_seeds.py",
        "collators/test_tokens.py",
        "data/loader/test_grouping.py",
        "data/loader/test_resuming.py",
        "data/packing/test_plan.py",
        "frameworks/test_batch.py",
        "released/test_loaders.py",
        "released/test_masks.py",
        "released/test_pickles.py",
        "robustness",
        "test_installation.py",
    )
]


@contextlib.contextmanager
def skipping_if_missing():
    try:
        yield
    except (ImportError, pytest.Collector.CollectError) as error:
        cause = error
        while cause is not None:
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
                pytest.skip(f"needs {cause.name}", allow_module_level=True)
            cause = cause.__cause__
        raise


class OptionalModule(pytest.Module):
    def collect(self):
        with skipping_if_missing():
            return super().collect()


def pytest_ignore_collect(collection_path):
    # The docs tokenize text, and doctest would report each skip as a failure.
    return collection_path.name == "test_documentation.py" or None


def pytest_pycollect_makemodule(module_path, parent):
    is_essential = any(map(module_path.is_relative_to, ESSENTIAL))
    return None if is_essential else OptionalModule.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with skipping_if_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_if_missing():
        return (yield)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Python {platform.python_version()}, NumPy {np.__version__}")
