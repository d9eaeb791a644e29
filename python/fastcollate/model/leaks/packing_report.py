"""What `check_packing` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PackingReport:
    """What `check_packing` found. It is true if all is well, and prints as a few lines of advice.

    >>> report = PackingReport(leaks=False, difference=0.0, advice=())
    >>> assert report, report
    >>> print(report)
    The documents stay apart: packed and alone, their outputs differ by 0.

    Attributes:
        leaks: Whether changing one document's tokens changed another's output.
        difference: The largest distance between a document's outputs packed and alone, relative to
            the size of the output. Wrong positions raise it too, without any leak.
        advice: What to change. Empty if nothing is wrong.
    """

    leaks: bool
    difference: float
    advice: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.advice

    def __str__(self) -> str:
        verdict = "see each other" if self.leaks else "stay apart"
        if self.advice and not self.leaks:
            verdict += ", but packing changes what is learnt"
        numbers = f"packed and alone, their outputs differ by {self.difference:.2g}"
        return "\n- ".join([f"The documents {verdict}: {numbers}.", *self.advice])
