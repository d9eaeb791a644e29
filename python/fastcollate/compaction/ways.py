"""The ways to compact a batch, which of them may be used, and which were."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

if TYPE_CHECKING:
    from torch import Tensor

Way: TypeAlias = Literal["split", "join", "prefix", "sparse"]
WAYS: tuple[Way, ...] = get_args(Way)
# The ways that change what a stack is given. A call uses at most one, and may add "sparse".
LAYOUTS = WAYS[:3]


@dataclass(frozen=True)
class Choice:
    ways: frozenset[Way] = frozenset(WAYS)
    # Whether a way is used wherever it can be, whatever the cost model says.
    is_forced: bool = False
    # A trial has only a few of a batch's rows, so it may take more memory than those would.
    is_trial: bool = False
    is_one_part: bool = False
    # Whether the caller reads nothing but the loss, so that outputs without a label are waste.
    is_loss_only: bool = True
    # BERT and RoBERTa in transformers 4 take a block mask only with three axes.
    has_flat_mask: bool = False

    @classmethod
    def of(cls, compact: object) -> Choice | None:
        if compact is None or isinstance(compact, bool):
            return cls() if compact else None
        for way in WAYS:
            if isinstance(compact, str) and compact == way:
                return cls(frozenset([way]), is_forced=True)
        raise ValueError(f"compact must be True, False or one of {WAYS}, not {compact!r}")


class Unsuited(Exception):
    """Says why a call of the model is left as it is."""


@dataclass
class Usage:
    """What happened to one batch."""

    # Each way that was used, in words.
    done: dict[Way, str] = field(default_factory=dict)
    obstacle: str | None = None
    # The dtypes that the stacks computed in.
    dtypes: set[str] = field(default_factory=set)
    # From the backward pass: whether a gradient reached an output that was never computed.
    misses: list[Tensor] = field(default_factory=list)

    def reads_padding(self) -> bool:
        return any(map(bool, self.misses))

    def check_gradients(self) -> None:
        """The check before training can't foresee a loss that reads padding only now and then."""
        if self.reads_padding():
            raise RuntimeError(
                "this batch's loss depends on the model's outputs at padding, which compact leaves "
                "out, so its gradient is wrong; mask the padding in the loss, or train without "
                "compact"
            )
