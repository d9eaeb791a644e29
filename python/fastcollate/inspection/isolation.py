"""Lets `describe` run a collator without changing it, and collects its warnings."""

from __future__ import annotations

import copy
import random
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from fastcollate.base.errors import BatchWarning
from fastcollate.base.module_names import is_ours
from fastcollate.base.protocols import CollateFn
from fastcollate.collators.shared.reporter import warning_afresh
from fastcollate.data.sources.source import Numbers

# Attributes that a copy of a collator shares: they are large, and collating does not change them.
_SHARED = ("tokenizer", "processor", "processing_class", "feature_extractor", "model", "config")
_MOST_WARNINGS = 8
_ROW = re.compile(r"\brow (\d+)")


def is_built_in(collator: CollateFn) -> bool:
    """Whether the collator is one of ours, and not a subclass."""
    return is_ours(type(collator))


def copy_of(collator: CollateFn) -> CollateFn:
    """Copies a collator with its counters and generators. What a function refers to is shared."""
    holders = (
        collator,
        getattr(collator, "__self__", None),
        getattr(collator, "data_collator", None),
    )
    shared = [getattr(holder, name, None) for holder in holders for name in _SHARED]
    try:
        twin = copy.deepcopy(collator, {id(one): one for one in shared})
    except (TypeError, RuntimeError):  # It holds a lock, an open file or the like.
        twin = copy.copy(collator)
    # A subclass may do all its work in `torch_call`.
    lacks_torch = getattr(twin, "return_tensors", None) == "pt" and not _has_torch()
    if twin is not collator and (is_built_in(twin) or lacks_torch):
        vars(twin)["return_tensors"] = "np"
    return twin


def _has_torch() -> bool:
    return sys.modules.get("torch", True) is not None and find_spec("torch") is not None


class WarningLog:
    """Keeps one message for each kind of warning."""

    def __init__(self) -> None:
        # The dataset indices of the rows in the batch that is being collated.
        self.rows: Numbers = np.zeros(0, np.int64)
        self._messages: dict[str, str] = {}

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(self._messages.values())

    def add(self, warning: Warning | str, category: type[Warning], *_: Any) -> None:
        message = str(warning)
        kind = re.sub(r"\d+|rows?", "", message)[:60]
        names_row = issubclass(category, BatchWarning) and _ROW.search(message)
        if kind in self._messages and not names_row:
            self._messages[kind] = message  # It may have a running count.
        elif kind not in self._messages and len(self._messages) < _MOST_WARNINGS:
            self._messages[kind] = _ROW.sub(self._renumbered, message, 1) if names_row else message

    def _renumbered(self, match: re.Match[str]) -> str:
        return f"row {self.rows[int(match[1])]}" if int(match[1]) < len(self.rows) else match[0]


@contextmanager
def isolated() -> Iterator[WarningLog]:
    """Yields a log of the block's warnings, and restores the global random generators afterwards.

    The log also gets warnings that were already given before the block.
    """
    log = WarningLog()
    with ExitStack() as scope:
        scope.callback(random.setstate, random.getstate())
        scope.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            scope.callback(torch.set_rng_state, torch.get_rng_state())
        scope.enter_context(warning_afresh())
        scope.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = log.add  # type: ignore[assignment]
        yield log
