"""The versions of transformers that `attach` serves."""

from __future__ import annotations

import sys


def transformers_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def check_transformers() -> None:
    """Earlier trainers lack methods that `attach` calls, and scale losses in another way."""
    if transformers_version() < (4, 53):
        version = sys.modules["transformers"].__version__
        raise ImportError(
            f"attach needs transformers 4.53 or later, not {version}: upgrade it, or give the "
            "trainer a fastcollate collator without attach"
        )
