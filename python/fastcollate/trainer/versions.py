"""Checks that an argument is a trainer, of a version that we support. It imports no library."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer


def transformers_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def check_trainer(trainer: Trainer, caller: str) -> None:
    if not hasattr(trainer, "data_collator") or not hasattr(trainer, "callback_handler"):
        raise ValueError(f"{caller} takes a built trainer, not a {type(trainer).__name__}")
    # Earlier trainers lack methods that we call, and scale losses in another way.
    if transformers_version() < (4, 53):
        version = sys.modules["transformers"].__version__
        raise ImportError(
            f"{caller} needs transformers 4.53 or later, not {version}: upgrade it, or give the "
            "trainer a fastcollate collator without attach"
        )
