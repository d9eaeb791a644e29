"""Which ways have been shown to be exact for a model and its loss."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch.distributed as dist
from torch.nn import Module

from fastcollate.compaction.anatomy import Anatomy
from fastcollate.compaction.batches import few_rows, on_device, ways_with_work
from fastcollate.compaction.trial import Comparison, Outcome, Run, attempt
from fastcollate.compaction.ways import LAYOUTS, WAYS, Choice, Usage, Way
from fastcollate.protocols import Columns

_logger = logging.getLogger("fastcollate")
_RAISED = "the check raised"
T = TypeVar("T")


class Proof:
    """It keeps no reference to the models, of which the first is the one that is trained."""

    def __init__(
        self,
        all_models: Sequence[Module],
        wanted: Choice,
        obstacles: Mapping[Way, str],
        *,
        has_gradient: bool,
        is_shared: bool,
    ) -> None:
        """With `is_shared`, all ranks make the same calls, as a loss that gathers needs."""
        self.anatomies = [Anatomy.of(model) for model in all_models]
        is_sharded = self.anatomies[0].is_sharded
        self._wanted = replace(wanted, is_one_part=wanted.is_one_part or is_sharded)
        # A sharded model has gradients only through `backward`, which would leave them behind.
        self._has_gradient, self._is_shared = has_gradient and not is_sharded, is_shared
        found: dict[Way, str] = {}
        for anatomy in self.anatomies:
            found |= anatomy.obstacles()
        found |= obstacles
        # Why each of these ways is not used, and by how much each of those differed.
        self.refused = {way: why for way, why in found.items() if way in wanted.ways}
        self.passed: dict[Way, float] = {}
        self._batches, self._is_news = 0, True

    @property
    def choice(self) -> Choice:
        return replace(self._wanted, ways=frozenset(self.passed))

    def _open_ways(self) -> frozenset[Way]:
        return self._wanted.ways - self.passed.keys() - self.refused.keys()

    def is_due(self) -> bool:
        """Counts a batch. While a way is open, ranks check at the 1st, 2nd, 4th, 8th and so on."""
        self._batches += 1
        return self._batches.bit_count() == 1 and bool(self._open_ways())

    def check(self, all_models: Sequence[Module], batch: Columns, run: Run) -> None:
        """Tries the ways that are still open, if this batch has work for them."""
        rows, open_ways = few_rows(batch), self._open_ways()
        with_work = ways_with_work(rows, self.anatomies[0].is_encoder_decoder)
        offers = self._gathered([way for way in WAYS if way in open_ways & with_work])
        rank = max(range(len(offers)), key=lambda rank: len(offers[rank]))
        if not offers[rank]:
            return
        # The few rows are too few for some losses.
        for candidate in (rows, batch):
            rows = self._of_rank(rank, candidate, all_models[0])
            plain = self._attempt(all_models, run, rows, Choice(frozenset(), is_trial=True))
            if all(self._gathered(isinstance(plain, Outcome) and plain.is_telling())):
                break
        else:
            if errors := [x for x in self._gathered(isinstance(plain, str) and plain) if x]:
                self.refused |= dict.fromkeys(open_ways, f"without any way, {errors[0]}")
                self._is_news = True
            return
        assert isinstance(plain, Outcome)
        for way in offers[rank]:
            self._check(all_models, run, rows, way, plain)
        self._is_news = True

    def _check(
        self, all_models: Sequence[Module], run: Run, rows: Columns, way: Way, plain: Outcome
    ) -> None:
        stacks = self.anatomies[0].stacks
        may_be_flat = way == "join" and not any(s.is_causal or not s.mask_width for s in stacks)
        reasons: list[str] = []
        for is_flat in (False, True)[: 1 + may_be_flat]:
            choice = replace(self._wanted, has_flat_mask=self._wanted.has_flat_mask or is_flat)
            # Sparse logits are tried on top of a split, which is quicker.
            ways = [way, *(x for x in self.passed if (x, way) == ("split", "sparse"))]
            trial = replace(choice, ways=frozenset(ways), is_forced=True, is_trial=True)
            verdicts = self._gathered(
                _verdict(self._attempt(all_models, run, rows, trial), plain, way)
            )
            differences = [x for x in verdicts if isinstance(x, float)]
            if len(differences) == len(verdicts):
                self.passed[way], self._wanted = max(differences), choice
                return
            reasons += [x for x in verdicts if isinstance(x, str)]
        # A mask in the wrong form raises, which says less than what the right form gave.
        self.refused[way] = min(reasons, key=lambda reason: reason.startswith(_RAISED))

    def _attempt(
        self, all_models: Sequence[Module], run: Run, rows: Columns, choice: Choice
    ) -> Outcome | str:
        try:
            return attempt(all_models, run, rows, choice, self._has_gradient)
        except Exception as error:  # A user's loss may raise anything at what it doesn't expect.
            return f"{_RAISED} {type(error).__name__}: {str(error).partition(chr(10))[0]}"

    def _gathered(self, own: T) -> list[T]:
        found = [own] * (dist.get_world_size() if self._is_shared else 1)
        if self._is_shared:
            dist.all_gather_object(found, own)
        return found

    def _of_rank(self, rank: int, rows: Columns, model: Module) -> Columns:
        """With the same rows, an error in the model stops all ranks at the same place."""
        if not self._is_shared:
            return rows
        sent = [on_device(rows, "cpu")]
        dist.broadcast_object_list(sent, rank)
        return on_device(sent[0], next(model.parameters()).device)

    def log(self, usage: Usage, during: str) -> None:
        """One line after the first batch, and one more after any later check."""
        if not self._is_news or not self._wanted.ways:
            return
        self._is_news = False
        why = "it has no waste" if self._open_ways() else "no way can be used"
        why = "the cost model expects no gain" if self.passed else why
        done = " and ".join(usage.done[way] for way in WAYS if way in usage.done)
        done = done or f"leaves this batch as it is: {why}"
        line = f"{during}, compact {done}."
        if self.passed:
            measure = "gradient" if self._has_gradient else "output"
            each = ", ".join(f"{way} {self.passed[way]:.0e}" for way in WAYS if way in self.passed)
            line += f" Relative difference from the plain batch's {measure}: {each}."
        for why in dict.fromkeys(self.refused.values()):
            line += f" Not {' or '.join(w for w in WAYS if self.refused.get(w) == why)}: {why}."
        # Without a layout, little is left to gain.
        is_futile = (self._wanted.ways & set(LAYOUTS) or self._wanted.ways) <= self.refused.keys()
        _logger.log(logging.WARNING if is_futile and not self.passed else logging.INFO, line)


def _verdict(found: Outcome | str, plain: Outcome, way: Way) -> float | str:
    """How far it differs from the plain outcome if it passes, or else why it fails."""
    if isinstance(found, str):
        return found
    if way not in found.usage.done:
        return found.usage.obstacle or "the loss does not call the model's stack"
    if found.usage.reads_padding():
        return "the loss depends on the outputs at padding"
    difference, is_same = Comparison.of(found, plain)
    return (
        difference if is_same else f"the result differs from the plain batch's by {difference:.1e}"
    )
