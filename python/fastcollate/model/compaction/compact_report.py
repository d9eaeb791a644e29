"""What `compact` did to some calls of a model, and the line that it logs about that."""

from __future__ import annotations

import logging
from collections.abc import Set
from dataclasses import dataclass, field

from fastcollate.base.module_names import pickled_from_package
from fastcollate.model.compaction.compact_options import (
    LAYER_METHODS,
    METHODS,
    Method,
    NotYetKnown,
    NoWaste,
    Unsupported,
)

_logger = logging.getLogger("fastcollate")
_WORDS = {
    "split": "splits the rows by length",
    "join": "skips the padding",
    "prefix": "skips the padding and computes shared prefixes once",
}


@pickled_from_package
@dataclass
class CompactReport:
    # Counts of positions: all in the padded batches, the padding, and those that were computed.
    positions: int = 0
    padding: int = 0
    computed: int = 0
    # The share of the logits that "sparse" computed in the last call.
    logits: float = 1.0
    # Each method that was used, with the relative difference that its check found.
    used: dict[Method, float] = field(default_factory=dict)
    # Why a method was not used, the last time that it was considered.
    reasons: dict[Method, str] = field(default_factory=dict)
    # The methods that the model or its loss rules out, however much padding a batch has.
    ruled_out: set[Method] = field(default_factory=set)
    # Whether a later step may use a method that this one could not yet.
    is_provisional: bool = False

    def add(self, positions: int, padding: int) -> None:
        """Counts one call, with all of its positions as computed."""
        self.positions += positions
        self.padding += padding
        self.computed += positions

    @property
    def skipped(self) -> float:
        """The share of the positions that the layers did not compute."""
        return 1 - self.computed / self.positions if self.positions else 0.0

    def record_skipped(self, methods: Set[Method], why: Unsupported) -> None:
        self.reasons |= dict.fromkeys(methods, str(why))
        self.is_provisional |= isinstance(why, NotYetKnown)
        if not isinstance(why, NoWaste | NotYetKnown):
            self.ruled_out |= methods

    @property
    def is_futile(self) -> bool:
        """Whether nothing was used, and the methods that matter most are all ruled out.

        Those are the methods for the layers, if any was considered: without them, little is gained.
        """
        main = self.reasons.keys() & LAYER_METHODS or self.reasons.keys()
        return not self.used and main <= self.ruled_out

    def __str__(self) -> str:
        if not (self.used or self.reasons):
            return "compact has seen no call of the model."
        done = [_WORDS[method] for method in METHODS[:3] if method in self.used][-1:]
        if done:
            done[0] += f", so the layers compute {1 - self.skipped:.0%} of the positions"
        if "sparse" in self.used:
            done.append(f"skips the logits of {1 - self.logits:.0%} of the positions")
        line = f"compact {', and '.join(done) or 'computes the plain batch'}."
        if self.used:
            each = ", ".join(f"{method} {found:.0e}" for method, found in self.used.items())
            line += f" Relative difference in its check: {each}."
        reasons = {method: self.reasons[method] for method in METHODS if method in self.reasons}
        reasons = {method: why for method, why in reasons.items() if method not in self.used}
        for why in dict.fromkeys(reasons.values()):
            line += f" Not {' or '.join(m for m in reasons if reasons[m] == why)}: {why}."
        return line


class Log:
    """Logs a line for the first batch, and one more if only a later batch is compacted."""

    def __init__(self) -> None:
        self._has_logged = self._has_logged_use = False

    def write(self, report: CompactReport, during: str) -> None:
        should_log = not self._has_logged or (report.used and not self._has_logged_use)
        if should_log and not report.is_provisional and (report.used or report.reasons):
            self._has_logged, self._has_logged_use = True, bool(report.used)
            level = logging.WARNING if report.is_futile else logging.INFO
            _logger.log(level, "%s, %s", during, report)
