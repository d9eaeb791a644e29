"""What `compact` may do, and what it must know of the code that calls the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

Method: TypeAlias = Literal["split", "join", "prefix", "sparse"]
METHODS: tuple[Method, ...] = get_args(Method)
# The methods that change what the layers compute. A call uses at most one, and may add "sparse".
LAYER_METHODS = frozenset(METHODS[:3])


@dataclass(frozen=True)
class CompactOptions:
    methods: frozenset[Method] = frozenset(METHODS)
    # Whether a method is used wherever it is exact, however little it saves.
    is_forced: bool = False

    @classmethod
    def of(cls, compact: object) -> CompactOptions | None:
        if compact is None or isinstance(compact, bool):
            return cls() if compact else None
        for method in METHODS:
            if isinstance(compact, str) and compact == method:
                return cls(frozenset([method]), is_forced=True)
        raise ValueError(f"compact must be True, False or one of {METHODS}, not {compact!r}")


@dataclass(frozen=True)
class Caller:
    """What the code outside the model does with the model's outputs."""

    # Whether it uses only the loss. If so, the logits and the positions after a decoder's last
    # label can be skipped.
    reads_only_loss: bool = False
    # Whether users get the outputs themselves, as from `Trainer.predict`.
    returns_predictions: bool = False
    # Whether it may use the KV cache that the model returns by default.
    reads_cache: bool = False
    # Whether it is a trainer with a loss that we don't know. The first step shows which outputs
    # that loss uses.
    has_own_loss: bool = False
    # Whether it is a trainer's training step.
    is_training: bool = False
    # Whether it may repeat a call without `compact`, with the same dropout, to get its gradient.
    may_replay: bool = False
    # Whether the loss is a sum over rows. Rows that share a token share its dropout, which changes
    # the expectation of any other loss.
    sums_over_rows: bool = False
    # Whether each layer may be called only once in a forward pass, so "split" makes one part.
    needs_one_part: bool = False
    # The batch's labels. A trainer that computes the loss itself does not pass them to the model.
    labels: object = None


class Unsupported(Exception):
    """Says why a call of the model is not compacted."""


class NoWaste(Unsupported):
    """The call has nothing worth skipping. That is normal, so it is not logged as a warning."""

    def __init__(self, why: str = "the batch has too little waste") -> None:
        super().__init__(why)


class NotYetKnown(Unsupported):
    def __init__(self) -> None:
        super().__init__("this call is not compacted, to see which outputs the loss uses")
