"""Decides whether a batch's padding may be skipped, and fills and guards the outputs there.

For transformers' heads, we know which outputs at padding they use. Any other code must first be
observed: by the gradient of one plain step, or by calling the model with noise at the padding.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.base import ranks
from fastcollate.model.compaction import readers
from fastcollate.model.compaction.calls import StackBatch, is_cache
from fastcollate.model.compaction.compact_options import Caller, NotYetKnown, Unsupported
from fastcollate.model.compaction.readers import DroppedOutputs, OutputUsage
from fastcollate.model.dry_run import without_effects
from fastcollate.model.intercept import Call
from fastcollate.model.properties import unwrapped
from fastcollate.model.structure import RootInfo
from fastcollate.model.tensors import map_tensors


class Replay:
    """A call of the outermost module, which can be made again while it is under way."""

    def __init__(self, call: Call, device_type: str) -> None:
        # A wrapper may change the dicts that it is given.
        self.call = _copied(call)
        # accelerate's autocast is not reentrant: it ends in the state that it last started from.
        self._autocast: AbstractContextManager[object] = nullcontext()
        if torch.amp.is_autocast_available(device_type):
            dtype, is_on = (
                torch.get_autocast_dtype(device_type),
                torch.is_autocast_enabled(device_type),
            )
            self._autocast = torch.autocast(device_type, dtype, is_on)

    @property
    def settings(self) -> tuple[object, ...]:
        """The names of the arguments, and the values of those that may choose another head."""
        given = [*enumerate(self.call.args), *self.call.kwargs.items()]
        return tuple(
            (name, value if isinstance(value, bool | str) else None) for name, value in given
        )

    def run(self, module: Module) -> Any:
        with self._autocast:
            return _copied(self.call)._replace(function=module.forward).run()


def _copied(call: Call) -> Call:
    args, kwargs = map_tensors(lambda tensor: tensor, (call.args, call.kwargs))
    return Call(call.function, args, kwargs)


class Trial:
    """Replaces `Padding` in a trial call: always skips padding, and puts zeros or noise there."""

    def __init__(self, with_noise: bool) -> None:
        self._with_noise = with_noise
        self.dropped: list[DroppedOutputs] = []

    def require_unread(self, *_: object) -> None:
        pass

    def blank(self, batch: StackBatch, output: Any) -> None:
        self.dropped.append(DroppedOutputs(batch.kept, batch.device))
        self.dropped[-1].fill(output, self._with_noise)


class Padding:
    """Allows padding to be skipped only if neither the head nor the loss uses its outputs."""

    def __init__(
        self,
        root: Module,
        info: RootInfo,
        caller: Caller,
        loss: OutputUsage,
        on_read: Callable[[Tensor], None],
    ) -> None:
        """In each backward pass, `on_read` is told whether a gradient reached skipped padding."""
        self._root, self._info, self._caller = root, info, caller
        self._loss, self._on_read = loss, on_read

    def require_unread(
        self,
        batch: StackBatch,
        replay: Replay | None,
        compacting: Callable[[Trial], AbstractContextManager[None]],
    ) -> None:
        """Raises `Unsupported` if the head or the loss may use the outputs at padding.

        `NotYetKnown` means that the call must run without compacting, and be passed to `watch`.
        """
        kinds, caller = readers.padding_kinds(batch), self._caller
        is_unknown = self._info.has_unknown_head or batch.has_router_loss
        if not kinds or not (is_unknown or caller.has_own_loss):
            return
        # Other ranks would not join in a further call of the model.
        may_call_model = not (self._info.is_sharded or ranks.distributed_if_initialized())
        by_gradient = torch.is_grad_enabled() and not may_call_model
        if caller.has_own_loss or by_gradient:
            self._require_unread_by_loss(kinds)
        if not is_unknown or by_gradient or replay is None:
            return
        key = "head", caller.returns_predictions, self._root.training, replay.settings
        head: OutputUsage = self._info.checks.setdefault(key, OutputUsage())
        if not head.has_seen(kinds):
            if not may_call_model or any(map(is_cache, replay.call.kwargs.values())):
                raise Unsupported("the model's own head may read the outputs at padding")
            head.note(kinds, self._head_reads_padding(replay, compacting))
        if head.reads_any(kinds):
            raise Unsupported("the model's head reads the outputs at padding")

    def _require_unread_by_loss(self, kinds: set[str]) -> None:
        if self._loss.reads_any(kinds):
            raise Unsupported("the loss reads the outputs at padding")
        # Evaluation relies on what training has shown. A call without a gradient during training,
        # such as a reference model's, shows nothing.
        is_seen = self._loss.has_seen(kinds)
        if not torch.is_grad_enabled() and (self._caller.is_training or not is_seen):
            raise Unsupported("no gradient shows whether the loss reads the outputs at padding")
        if not is_seen:
            raise NotYetKnown

    def _head_reads_padding(
        self, replay: Replay, compacting: Callable[[Trial], AbstractContextManager[None]]
    ) -> bool:
        trials, outputs = (Trial(with_noise=False), Trial(with_noise=True)), []
        for trial in trials:
            with without_effects(self._root, is_compiled=self._info.is_compiled), compacting(trial):
                try:
                    outputs.append(replay.run(unwrapped(self._root)))
                except Exception:  # A user's model may need a gradient, or refuse the noise.
                    return True
        exempt = [] if self._caller.returns_predictions else trials[0].dropped
        return readers.outputs_differ(outputs[0], outputs[1], exempt)

    def watch(self, batch: StackBatch, output: Any) -> None:
        """Notes whether the gradient of a plain call reaches the padding."""
        kinds = readers.padding_kinds(batch)

        def note(reaches_padding: Tensor, reaches_any: Tensor) -> None:
            if reaches_any:
                self._loss.note(kinds, bool(reaches_padding))

        if self._caller.is_training:
            readers.require_gradient(output)
        DroppedOutputs(batch.kept, batch.device).on_gradient(output, note)

    def blank(self, batch: StackBatch, output: Any) -> None:
        """Puts zeros at the skipped positions, and reports any gradient that reaches them."""
        dropped, notify = DroppedOutputs(batch.kept, batch.device), self._on_read
        dropped.fill(output, with_noise=False)
        if self._caller.is_training and batch.outer.is_read_by_unknown and torch.is_grad_enabled():
            readers.require_gradient(output)
        dropped.on_gradient(output, lambda reaches_padding, _: notify(reaches_padding))
