"""What `profile` found, as fields and as a table."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from fastcollate.base.module_names import pickled_from_package
from fastcollate.inspection.description import Description

# A smaller speed-up could be timing noise.
LEAST_GAIN = 1.05


@pickled_from_package
@dataclass(frozen=True)
class MethodProfile:
    """One method's figures. They are `None` if the method is not used, and `problem` says why."""

    speedup: float | None = None
    gradient_difference: float | None = None
    problem: str | None = None


@pickled_from_package
@dataclass(frozen=True)
class Profile:
    # The time of one batch's forward and backward pass, without `compact`.
    seconds: float
    # The share of a step in which the loop waits for rows to be fetched and collated.
    fetching: float
    # The share of the positions that are padding.
    padding: float
    # The share of the tokens that have no label, or `None` if the labels are not per token.
    unlabelled: float | None
    # Each method's figures, by the name that `compact=` takes.
    ways: Mapping[str, MethodProfile]
    # The speed-up of `compact=True`, which chooses among the methods and combines them.
    speedup: float
    # The budget that gives an epoch as many steps as it has now, if there can be one.
    max_tokens: int | None
    call: str
    # Advice beyond `compact`, and what the figures leave out.
    notes: tuple[str, ...] = ()
    # What `describe` finds in a sample of the rows.
    data: Description | None = field(default=None, repr=False)

    def __str__(self) -> str:
        lines = [
            f"Forward and backward     {self.seconds:.3g} s for a typical batch",
            f"Fetching and collating   {self.fetching:.1%} of a step",
            f"Padding                  {self.padding:.0%} of the positions",
        ]
        if self.unlabelled is not None:
            lines.append(f"Without a label          {self.unlabelled:.0%} of the tokens")
        lines += [
            f"{title:24} {rows}" for title, rows in (self.data._faults() if self.data else ())
        ]
        lines += ["", "Method     Speed-up   Gradient difference"]
        for name, method in self.ways.items():
            if method.speedup is None:
                lines.append(f"{name:10} not used: {method.problem}")
            else:
                lines.append(f"{name:10} {method.speedup:7.2f}×   {method.gradient_difference:.0e}")
        lines += [f"{'together':10} {self.speedup:7.2f}×", ""]
        if self.max_tokens is not None:
            budget = f"max_tokens={self.max_tokens}"
            lines.append(f"{budget} would keep the number of steps, with other rows in each.")
        lines += [textwrap.fill(note, 96, break_on_hyphens=False) for note in self.notes]
        helps = (
            max(self.speedup, *(method.speedup or 0 for method in self.ways.values())) >= LEAST_GAIN
        )
        lines.append("For the same steps, faster:" if helps else "compact would not help here.")
        return "\n".join([*lines, f"    {self.call}"])
