"""Intercepts a model's calls, applies the chosen methods, and looks after what they leave out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate import ranks
from fastcollate.compaction import check, readers
from fastcollate.compaction.batch import ModelCall, StackBatch, is_cache
from fastcollate.compaction.choice import Chooser
from fastcollate.compaction.intercept import Call, Handler, Steps, intercepting, unchanged
from fastcollate.compaction.masks import MaskRecorder
from fastcollate.compaction.model_info import ModelInfo, RootInfo, StackInfo, unwrapped
from fastcollate.compaction.options import (
    LAYER_METHODS,
    Caller,
    CompactOptions,
    NotYetKnown,
    Unsupported,
)
from fastcollate.compaction.readers import DroppedOutputs, Readings
from fastcollate.compaction.report import Report
from fastcollate.compaction.sparse import Selection
from fastcollate.compaction.tensors import map_tensors


@dataclass
class _Running:
    """A call of a model that is under way."""

    model: ModelCall
    masks: MaskRecorder = field(default_factory=MaskRecorder)
    selection: Selection | None = None

    def selects_from(self, stack: StackInfo) -> bool:
        return self.selection is not None and stack is self.model.info.stacks[-1]


class Compactor:
    def __init__(
        self,
        root: Module,
        options: CompactOptions,
        caller: Caller,
        report: Report,
        loss: Readings | None = None,
        on_padding_read: Callable[[Tensor], None] = readers.refuse_gradient,
    ) -> None:
        """`loss` has what the loss was seen to read. A trainer's models share one."""
        self._root, self._options, self._caller, self._report = root, options, caller, report
        self._info, self._on_padding_read = RootInfo.of(root), on_padding_read
        self._loss: Readings = loss or self._info.checks.setdefault("loss", Readings())
        self._chooser = Chooser(root, self._info, options, caller, report)
        self._outermost: _Replay | None = None
        self._running: _Running | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Meanwhile this thread's calls of the model are compacted."""
        handlers: dict[Module, Handler] = {}
        if self._info.obstacle:
            self._report.refuse(self._options.methods, Unsupported(self._info.obstacle))
        else:
            for info in self._info.models:
                model = self._root.get_submodule(info.name)
                for stack_info in info.stacks:
                    stack = model.get_submodule(stack_info.name)
                    handlers[stack] = partial(self._on_stack, stack, stack_info)
                handlers[model] = partial(self._on_model, model, info, handlers.get(model))
            outermost = unwrapped(self._root)
            handlers[outermost] = partial(self._on_outermost, handlers.get(outermost, unchanged))
        with intercepting(handlers), _more_graphs() if self._info.is_compiled else nullcontext():
            yield

    def _on_outermost(self, inner: Handler, call: Call) -> Steps:
        before = self._outermost
        if before is None:
            self._outermost = _Replay(call, next(self._root.parameters()).device.type)
        try:
            return (yield from inner(call))
        finally:
            self._outermost = before

    def _on_model(self, model: Module, info: ModelInfo, inner: Handler | None, call: Call) -> Steps:
        """`inner` is the handler of its stack, if the model has no head."""
        running, watches_logits = _Running(ModelCall(model, info, call, self._caller)), False
        if "sparse" in self._options.methods and self._caller.reads_only_loss:
            try:
                running.selection = self._chooser.selection(
                    running.model, call.function, self._loss
                )
                call = call.with_keywords(running.selection.arguments)
            except Unsupported as why:
                self._report.refuse({"sparse"}, why)
                watches_logits = isinstance(why, NotYetKnown)
        stacks = (model.get_submodule(stack.name) for stack in info.stacks)
        before, self._running = self._running, running
        try:
            with running.masks.recording({stack.config._attn_implementation for stack in stacks}):
                output = yield from (inner or unchanged)(call)
        finally:
            self._running = before
        if watches_logits:
            readers.watch_logits(output, self._loss)
        return output if running.selection is None else running.selection.restore(output)

    def _on_stack(self, stack: Module, info: StackInfo, call: Call) -> Steps:
        running = self._running
        if running is None or not any(info is one for one in running.model.info.stacks):
            # The caller has reached past the head.
            bare = replace(info, name="")
            model = ModelInfo("", (bare,), "tokens", has_lm_head=False, is_encoder_decoder=False)
            return (
                yield from self._on_model(stack, model, partial(self._on_stack, stack, bare), call)
            )
        if self._options.methods & LAYER_METHODS:
            output = yield from self._compacted(stack, info, running, call)
        else:
            output = yield call
        if running.selection is not None and running.selects_from(info):
            output = running.selection.select(output)
        return output

    def _compacted(self, stack: Module, info: StackInfo, running: _Running, call: Call) -> Steps:
        report, wanted = self._report, self._options.methods & LAYER_METHODS
        try:
            batch = StackBatch(stack, info, call, running.model)
            report.add(batch.size)
            self._chooser.require_waste(batch, call.function)
            self._require_unread_padding(batch)
            engine, verdict = self._chooser.engine(batch, call.function, running.masks)
        except NotYetKnown as why:
            report.refuse(wanted, why)
        except Unsupported as why:
            report.refuse(wanted - report.reasons.keys() or wanted, why)
            batch = None
        else:
            output = yield from engine.steps(call)
            if engine.method is None:
                report.refuse(wanted, engine.obstacle)
                return output
            report.used[engine.method] = verdict.difference
            report.computed -= batch.size - engine.count
            # The selection takes only positions that were computed.
            if not batch.kept.all() and not (running.selects_from(info) and len(output) == 1):
                self._blank_padding(batch, output)
            return output
        output = yield call
        if batch is not None:
            self._watch_padding(batch, output)
        return output

    def _require_unread_padding(self, batch: StackBatch) -> None:
        """The heads of transformers are known. Any other code is first seen at work."""
        kinds, caller = readers.padding_kinds(batch), self._caller
        is_unknown = self._chooser.is_head_unknown(batch)
        if not kinds or not (is_unknown or caller.has_own_loss):
            return
        # Other ranks would not join in a further call of the model.
        may_call_model = not (self._info.is_sharded or ranks.joined())
        shows_gradient = torch.is_grad_enabled()
        by_gradient = shows_gradient and (caller.is_training or not may_call_model)
        if caller.has_own_loss or by_gradient:
            if not self._loss.read_padding.isdisjoint(kinds):
                raise Unsupported("the loss reads the outputs at padding")
            if not shows_gradient and (caller.is_training or not self._loss.has_seen(kinds)):
                raise Unsupported("no gradient shows whether the loss reads the outputs at padding")
            if not self._loss.has_seen(kinds):
                raise NotYetKnown
        if is_unknown and not by_gradient and self._outermost is not None:
            key = "head", caller.returns_predictions, *self._outermost.call.kwargs
            head: Readings = self._info.checks.setdefault(key, Readings())
            if not head.has_seen(kinds):
                if not may_call_model or any(map(is_cache, self._outermost.call.kwargs.values())):
                    raise Unsupported("the model's own head may read the outputs at padding")
                head.note(kinds, self._head_reads_padding(self._outermost))
            if not head.read_padding.isdisjoint(kinds):
                raise Unsupported("the model's head reads the outputs at padding")

    def _head_reads_padding(self, replay: _Replay) -> bool:
        """Calls the model with zeros at the positions that are left out, and then with noise."""
        options = replace(self._options, methods=self._options.methods & LAYER_METHODS)
        outputs = []
        for with_noise in (False, True):
            trial = _HeadTrial(self._root, options, self._caller, with_noise)
            with check.without_effects(self._root, self._info.is_compiled), trial.active():
                outputs.append(replay.run(unwrapped(self._root)))
        exempt = [] if self._caller.returns_predictions else trial.dropped
        return readers.outputs_differ(outputs[0], outputs[1], exempt)

    def _watch_padding(self, batch: StackBatch, output: Any) -> None:
        kinds = readers.padding_kinds(batch)

        def note(reaches_padding: Tensor, reaches_any: Tensor) -> None:
            if reaches_any:
                self._loss.note(kinds, bool(reaches_padding))

        if self._caller.is_training:
            readers.require_gradient(output)
        DroppedOutputs(batch.kept, batch.device).on_gradient(output, note)

    def _blank_padding(self, batch: StackBatch, output: Any) -> None:
        dropped, notify = DroppedOutputs(batch.kept, batch.device), self._on_padding_read
        dropped.fill(output, with_noise=False)
        is_unknown = self._caller.has_own_loss or self._info.has_unknown_head
        if self._caller.is_training and is_unknown and torch.is_grad_enabled():
            readers.require_gradient(output)
        dropped.on_gradient(output, lambda reaches_padding, _: notify(reaches_padding))


def _more_graphs() -> AbstractContextManager[object]:
    """Dynamo counts graphs by function, and one decorator wraps every `forward` of transformers.

    Each break at one of our handlers makes that count grow. At the limit, no layer is compiled.
    """
    config = torch._dynamo.config
    patch: AbstractContextManager[object] = config.patch(
        recompile_limit=max(config.recompile_limit, 64)
    )
    return patch


class _HeadTrial(Compactor):
    """Leaves out the padding of a model whose head we don't know yet."""

    def __init__(
        self, root: Module, options: CompactOptions, caller: Caller, with_noise: bool
    ) -> None:
        super().__init__(root, options, caller, Report())
        self._with_noise = with_noise
        self.dropped: list[DroppedOutputs] = []

    def _require_unread_padding(self, batch: StackBatch) -> None:
        pass

    def _blank_padding(self, batch: StackBatch, output: Any) -> None:
        self.dropped.append(DroppedOutputs(batch.kept, batch.device))
        self.dropped[-1].fill(output, self._with_noise)


class _Replay:
    """A call that can be made again while it is under way."""

    def __init__(self, call: Call, device_type: str) -> None:
        # A wrapper may change the dicts that it is given.
        self.call = _copied(call)
        # accelerate's autocast is not reentrant: it ends in the state that it last started from.
        self._autocast: AbstractContextManager[object] = nullcontext()
        if torch.amp.is_autocast_available(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            self._autocast = torch.autocast(
                device_type, dtype, torch.is_autocast_enabled(device_type)
            )

    def run(self, module: Module) -> Any:
        with self._autocast:
            return _copied(self.call)._replace(function=module.forward).run()


def _copied(call: Call) -> Call:
    args, kwargs = map_tensors(lambda tensor: tensor, (call.args, call.kwargs))
    return Call(call.function, args, kwargs)
