"""Detects whether a head or a loss uses the outputs that `compact` skips."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastcollate.model.compaction.calls import StackBatch
from fastcollate.model.compaction.unique_tokens import token_axis
from fastcollate.model.compare import relative_difference, rounding_error
from fastcollate.model.tensors import map_tensors, tensors_in, to_device

_PER_TOKEN = ("last_hidden_state", "hidden_states", "router_logits")


@dataclass
class OutputUsage:
    """Which outputs a head or a loss was seen to use. Each kind of padding is judged separately."""

    ignored_padding: set[str] = field(default_factory=set)
    read_padding: set[str] = field(default_factory=set)
    # Whether the loss uses the logits; `None` until a step in which it got logits has shown that.
    reads_logits: bool | None = None
    has_got_logits: bool = False

    def end_step(self) -> None:
        if self.has_got_logits:
            self.reads_logits = bool(self.reads_logits)

    def note(self, kinds: set[str], is_read: bool) -> None:
        (self.read_padding if is_read else self.ignored_padding).update(kinds)

    def reads_any(self, kinds: set[str]) -> bool:
        return not self.read_padding.isdisjoint(kinds)

    def has_seen(self, kinds: set[str]) -> bool:
        return kinds <= self.ignored_padding or self.reads_any(kinds)


def padding_kinds(batch: StackBatch) -> set[str]:
    """Where the positions that would be skipped lie: "left", "right" or "within" their rows."""
    sides = {"left": batch.before_first, "right": batch.after_last}
    sides["within"] = ~(batch.before_first | batch.after_last)
    return {kind for kind, marks in sides.items() if (marks & ~batch.kept).any()}


class DroppedOutputs:
    """A stack's outputs at the positions that are left out."""

    def __init__(self, kept: NDArray[np.bool_], device: torch.device) -> None:
        self._dropped = to_device(~kept, device)

    def marks(self, tensor: Tensor) -> Tensor | None:
        """Marks the skipped positions, in a shape that broadcasts over `tensor`.

        Returns `None` if the tensor does not have features for each token.
        """
        dropped = self._dropped.to(tensor.device)
        if tensor.ndim == 2 and len(tensor) == dropped.numel():
            return dropped.view(-1, 1)
        axis = token_axis(tensor, *dropped.shape) if tensor.ndim > 2 else None
        return (
            None if axis is None else dropped.view(*dropped.shape, *[1] * (tensor.ndim - axis - 2))
        )

    def fill(self, output: Any, with_noise: bool) -> None:
        """Fills the skipped positions with zeros, or with noise that would show in any use."""

        def filled(tensor: Tensor) -> Tensor:
            if (marks := self.marks(tensor)) is None:
                return tensor
            if not with_noise:
                return tensor.masked_fill(marks, 0)
            # This uses no random generator, so the rest of the model gets its usual random numbers.
            noise = 10 * torch.arange(tensor.shape[-1], device=tensor.device).cos()
            return torch.where(marks, noise.to(tensor), tensor)

        _change_per_token(output, filled)

    def on_gradient(self, output: Any, notify: Callable[[Tensor, Tensor], None]) -> None:
        """Tells `notify` whether a gradient reaches the skipped positions, and any position."""

        def hook(gradient: Tensor | None) -> None:
            if gradient is not None and (marks := self.marks(gradient)) is not None:
                # Not `!= 0`, which the NaN of a step that overflowed in float16 would pass.
                is_read = (gradient.amax(-1, True) > 0) | (gradient.amin(-1, True) < 0)
                notify((is_read & marks).any(), is_read.any())

        for tensor in {id(one): one for one in _per_token(output)}.values():
            if tensor.requires_grad:
                tensor.register_hook(hook)


def _per_token(output: Any) -> Iterator[Tensor]:
    return tensors_in([output.get(name) for name in _PER_TOKEN])


def require_gradient(output: Any) -> None:
    """Makes a frozen stack's outputs require a gradient, which shows whether the loss uses them.

    They are not made leaves, since a leaf couldn't be changed in place.
    """

    def tracked(tensor: Tensor) -> Tensor:
        return tensor if tensor.requires_grad else tensor + tensor.new_zeros((), requires_grad=True)

    _change_per_token(output, tracked)


def _change_per_token(output: Any, change: Callable[[Tensor], Tensor]) -> None:
    """Applies `change` to each per-token output, in place.

    The last of `hidden_states` stays the same tensor as `last_hidden_state`.
    """
    changed = {id(one): change(one) for one in {id(x): x for x in _per_token(output)}.values()}
    fields = {name: output[name] for name in _PER_TOKEN if output.get(name) is not None}
    for name, value in map_tensors(lambda tensor: changed[id(tensor)], fields).items():
        output[name] = value


def refuse_gradient(is_read: Tensor) -> None:
    """Raises if a gradient reached skipped padding, which no earlier batch could have foretold."""
    if is_read:
        raise RuntimeError(
            "this batch's loss depends on the model's outputs at padding, which compact leaves "
            "out, so its gradient is wrong; mask the padding in the loss, or train without compact"
        )


def outputs_differ(first: Any, second: Any, exempt: Sequence[DroppedOutputs]) -> bool:
    """Whether two outputs differ by more than rounding, except at the positions in `exempt`."""
    firsts, seconds = list(tensors_in(first)), list(tensors_in(second))
    if not firsts or len(firsts) != len(seconds):
        return True
    for one, other in zip(firsts, seconds, strict=True):
        limit = 8 * rounding_error(one) if one.is_floating_point() else 0
        for dropped in exempt:
            if one.shape == other.shape and (marks := dropped.marks(one)) is not None:
                other = torch.where(marks, one, other)
        if relative_difference(other, one) > limit:
            return True
    return False


def watch_logits(output: Any, output_usage: OutputUsage) -> None:
    """Wraps the output's logits, so that any use of them is noted in `output_usage`."""

    class Watched(Tensor):  # type: ignore[misc]
        @classmethod
        def __torch_function__(
            cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            output_usage.reads_logits = True
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

    output_usage.has_got_logits = True
    if output.get("logits") is not None:
        output["logits"] = output["logits"].as_subclass(Watched)
