"""Intercepts a model's calls, and applies the methods that are chosen for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.base import private_api
from fastcollate.model.compaction import head, readers
from fastcollate.model.compaction.calls import ModelCall, StackBatch
from fastcollate.model.compaction.choice import Chooser
from fastcollate.model.compaction.compact_options import (
    LAYER_METHODS,
    Caller,
    CompactOptions,
    NotYetKnown,
    NoWaste,
    Unsupported,
)
from fastcollate.model.compaction.compact_report import CompactReport
from fastcollate.model.compaction.layers import CompactLayers
from fastcollate.model.compaction.mask_rules import MaskRecorder
from fastcollate.model.compaction.padding_guard import Padding, Replay, Trial
from fastcollate.model.compaction.readers import OutputUsage
from fastcollate.model.compaction.sparse import Selection
from fastcollate.model.compaction.unique_tokens import UniqueTokens
from fastcollate.model.intercept import Call, Handler, Steps, intercepting, unchanged
from fastcollate.model.properties import unwrapped
from fastcollate.model.structure import ModelInfo, RootInfo, StackInfo


@dataclass
class _Running:
    """A call of a model that is under way."""

    model: ModelCall
    masks: MaskRecorder = field(default_factory=MaskRecorder)
    selection: Selection | None = None
    # Holds the patches that are removed when the call ends.
    scope: ExitStack = field(default_factory=ExitStack)

    def selects_from(self, stack: StackInfo) -> bool:
        return self.selection is not None and stack is self.model.info.stacks[-1]


class Compactor:
    def __init__(
        self,
        root: Module,
        options: CompactOptions,
        caller: Caller,
        report: CompactReport,
        loss: OutputUsage | None = None,
        on_padding_read: Callable[[Tensor], None] = readers.refuse_gradient,
    ) -> None:
        """`loss` records which outputs the loss was seen to use. A trainer's models share it."""
        self._root, self._options, self._caller, self._report = root, options, caller, report
        self._info = RootInfo.of(root)
        self._loss: OutputUsage = loss or self._info.checks.setdefault("loss", OutputUsage())
        self._chooser = Chooser(root, self._info, options, caller, report)
        self._padding: Padding | Trial = Padding(
            root, self._info, caller, self._loss, on_padding_read
        )
        self._outermost: Replay | None = None
        self._running: _Running | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, this thread's calls of the model are compacted."""
        handlers: dict[Module, Handler] = {}
        if self._info.obstacle:
            self._report.record_skipped(self._options.methods, Unsupported(self._info.obstacle))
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
            self._outermost = Replay(call, next(self._root.parameters()).device.type)
        try:
            return (yield from inner(call))
        finally:
            self._outermost = before

    def _on_model(self, model: Module, info: ModelInfo, inner: Handler | None, call: Call) -> Steps:
        """Handles a call of a model. `inner` is its stack's handler, if the model has no head."""
        if _is_in_checkpoint():
            why = "the whole call is in a checkpoint, which would repeat it without compact"
            self._report.record_skipped(self._options.methods, Unsupported(why))
            stacks = (model.get_submodule(stack.name) for stack in info.stacks)
            with intercepting(dict.fromkeys(stacks, unchanged)):
                return (yield call)
        running = _Running(ModelCall(model, info, call, self._caller, self._info.has_unknown_head))
        watches_logits = False
        if "sparse" in self._options.methods and self._caller.reads_only_loss:
            try:
                running.selection = self._chooser.selection(
                    running.model, call.function, self._loss
                )
                call = call.with_keywords(running.selection.arguments)
            except Unsupported as why:
                self._report.record_skipped({"sparse"}, why)
                watches_logits = isinstance(why, NotYetKnown)
        stacks = (model.get_submodule(stack.name) for stack in info.stacks)
        before, self._running = self._running, running
        try:
            implementations = {private_api.attention_of(stack) for stack in stacks}
            with running.scope, running.masks.recording(implementations):
                output = yield from (inner or unchanged)(call)
        finally:
            self._running = before
        if watches_logits:
            readers.watch_logits(output, self._loss)
        return output if running.selection is None else running.selection.restore(output)

    def _on_stack(self, stack: Module, info: StackInfo, call: Call) -> Steps:
        running = self._running
        if running is None or not any(info is one for one in running.model.info.stacks):
            # The caller has called the stack directly, without the model's head.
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
            self._chooser.check_with_all_ranks(batch, call.function)
            report.add(batch.size, padding=batch.size - int(batch.real.sum()))
            self._chooser.require_waste(batch)
            self._padding.require_unread(batch, self._outermost, self._trial)
            engine, verdict = self._chooser.engine(batch, call.function, running.masks)
        except Unsupported as why:
            report.record_skipped(wanted - report.reasons.keys() or wanted, why)
            is_watched = isinstance(why, NotYetKnown)
        else:
            output = yield from engine.steps(call)
            if engine.method is None:
                report.record_skipped(wanted, engine.obstacle or NoWaste())
                return output
            report.used[engine.method] = verdict.difference
            report.computed -= batch.size - engine.count
            # The selection takes only positions that were computed.
            if not batch.kept.all() and not (running.selects_from(info) and len(output) == 1):
                self._padding.blank(batch, output)
            if isinstance(engine, CompactLayers) and engine.tokens and running.selection is None:
                self._compact_head(running, batch, engine.tokens)
            return output
        output = yield call
        if is_watched and isinstance(self._padding, Padding):
            self._padding.watch(batch, output)
        return output

    def _trial(self, padding: Trial) -> AbstractContextManager[None]:
        options = replace(self._options, methods=self._options.methods & LAYER_METHODS)
        trial = Compactor(self._root, options, self._caller, CompactReport())
        trial._padding = padding
        return trial.active()

    def _compact_head(self, running: _Running, batch: StackBatch, tokens: UniqueTokens) -> None:
        """Makes a language modelling head run once for each unique token, until the call ends.

        That is exact, since transformers' language modelling heads treat each token by itself.
        """
        model, columns = running.model, running.model.arguments.get("logits_to_keep")
        is_lm = model.info.has_lm_head and model.info.head == "tokens"
        if is_lm and batch.info is model.info.stacks[-1] and not isinstance(columns, Tensor):
            columns = min(columns or batch.shape[1], batch.shape[1])
            handler = partial(head.on_unique_tokens, tokens, batch.kept, columns)
            running.scope.enter_context(
                intercepting({model.model.get_output_embeddings(): handler})
            )


def _is_in_checkpoint() -> bool:
    """Whether this runs inside `torch.utils.checkpoint`, as its saved-tensor hooks show."""
    innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    hooks = innermost(True) if innermost and torch.is_grad_enabled() else None
    return bool(hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint")


def _more_graphs() -> AbstractContextManager[object]:
    """Returns a context that raises Dynamo's recompile limit.

    Dynamo counts graphs by function, and one decorator wraps every `forward` of transformers. So
    each graph break at one of our handlers adds to one count. At the limit, no layer is compiled.
    """
    config = torch._dynamo.config
    patch: AbstractContextManager[object] = config.patch(
        recompile_limit=max(config.recompile_limit, 64)
    )
    return patch
