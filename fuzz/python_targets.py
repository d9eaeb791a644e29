"""Runs a check of `tests/robustness` under atheris: `python_targets.py TARGET [options]`."""

import sys
import warnings
from importlib import import_module

import atheris

with atheris.instrument_imports(include=["fastcollate"]):
    import fastcollate  # noqa: F401

from robustness.choices import Choices

check = import_module(f"robustness.fuzzed_{sys.argv.pop(1)}").check
warnings.simplefilter("ignore")
atheris.Setup(sys.argv, lambda data: check(Choices(data)))
atheris.Fuzz()
