"""Modules that no longer exist, but that users' pickles name."""

from __future__ import annotations

import sys
from types import ModuleType

from fastcollate.collation.base import DataCollatorMixin
from fastcollate.collation.seeds import MaskStream
from fastcollate.frameworks.batch import Batch

_FORMER: dict[str, dict[str, type]] = {
    "fastcollate.batch": {"Batch": Batch},
    "fastcollate.collators.base": {"DataCollatorMixin": DataCollatorMixin},
    "fastcollate.masking": {},
    "fastcollate.masking.seeds": {"Stream": MaskStream},
}


def register() -> None:
    """`pickle` imports the package before its module, and then finds the module here."""
    for name, classes in _FORMER.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(classes)
