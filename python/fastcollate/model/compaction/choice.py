"""Chooses, for one call of a model, the methods that are exact and worth using."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from fastcollate.model.compaction import layers, sparse
from fastcollate.model.compaction.calls import ModelCall, StackBatch
from fastcollate.model.compaction.checking import Verdict, settings_of
from fastcollate.model.compaction.compact_options import (
    LAYER_METHODS,
    Caller,
    CompactOptions,
    NotYetKnown,
    NoWaste,
    Unsupported,
)
from fastcollate.model.compaction.compact_report import CompactReport
from fastcollate.model.compaction.head_check import check_head
from fastcollate.model.compaction.layers import CompactLayers
from fastcollate.model.compaction.mask_rules import MaskRecorder
from fastcollate.model.compaction.readers import OutputUsage
from fastcollate.model.compaction.sharing import (
    LEAST_SAVING,
    Sharing,
    possible_sharing,
    unique_tokens,
)
from fastcollate.model.compaction.split import Split
from fastcollate.model.compaction.stack_check import StackCheck
from fastcollate.model.dry_run import without_effects
from fastcollate.model.foreign_code import has_dropout, is_foreign
from fastcollate.model.structure import RootInfo

Forward = Callable[..., Any]
_ENGINE = LAYER_METHODS - {"split"}


@dataclass(frozen=True)
class Chooser:
    """Chooses how to compact a call. Its methods raise `Unsupported` to say why they can't.

    A check calls the layers, which the ranks of a sharded model must do together. So a sharded
    model is checked before its batch is looked at, and any other model only once a batch has work
    to skip.
    """

    root: Module
    info: RootInfo
    options: CompactOptions
    caller: Caller
    report: CompactReport

    def selection(self, model: ModelCall, forward: Forward, loss: OutputUsage) -> sparse.Selection:
        sparse.require_support(model)
        if model.is_read_by_unknown and not self.options.is_forced:
            raise Unsupported('the loss may read the logits; if it does not, pass compact="sparse"')
        if self.info.is_sharded:
            self._check_head(model, forward)
        sparse.require_waste(model, self.options.is_forced)
        hooks = (hook for one in (self.root, model.model) for hook in one._forward_hooks.values())
        if model.foreign_code.inner or any(map(is_foreign, hooks)):
            raise Unsupported("a hook on the model may read the logits")
        if model.is_read_by_unknown and loss.reads_logits is not False:
            raise Unsupported("the loss reads the logits") if loss.reads_logits else NotYetKnown()
        verdict = self._check_head(model, forward)
        selection = sparse.Selection(model, verdict.shift)
        self.report.used["sparse"], self.report.logits = verdict.difference, selection.share
        return selection

    def check_with_all_ranks(self, batch: StackBatch, forward: Forward) -> None:
        if self.info.is_sharded:
            with suppress(Unsupported):
                try:
                    self._check_engine(batch, forward)
                except Unsupported:
                    self._check_split(batch, forward)

    def require_waste(self, batch: StackBatch) -> None:
        unique_tokens(batch, self._most_sharing(batch), True, self._least_saving)
        if name := batch.outer.foreign_code.inner:
            raise Unsupported(f"a hook on {name} would see other tensors")
        # Gradient caching and reentrant checkpointing repeat a call that had no gradient, maybe
        # outside the `compact` block. Both calls must draw the same dropout, so neither is
        # compacted.
        is_repeated = not torch.is_grad_enabled() or self.info.checks.get("repeats")
        if self.caller.may_replay and is_repeated and has_dropout(batch.stack):
            self.info.checks["repeats"] = True
            raise NoWaste("the model has run with dropout and no gradient, as in gradient caching")

    def engine(
        self, batch: StackBatch, forward: Forward, masks: MaskRecorder
    ) -> tuple[CompactLayers | Split, Verdict]:
        try:
            verdict = self._check_engine(batch, forward)
        except Unsupported as why:
            engine_problem = why.with_traceback(None)
        else:
            sharing = self._sharing(batch, verdict)
            engine = CompactLayers(batch, masks, sharing, self._least_saving, self.info.is_sharded)
            return engine, verdict
        self.report.record_skipped(self.options.methods & _ENGINE, engine_problem)
        try:
            if name := batch.outer.foreign_code.embedding:
                raise Unsupported(f"a hook on {name} would see other tensors")
            is_one_part = self.caller.needs_one_part or self.info.is_sharded
            split = Split(batch, is_one_part, self.options.is_forced)
            verdict = self._check_split(batch, forward)
            split.require_exact_padding(verdict.keeps_padding)
            return split, verdict
        except Unsupported as why:
            if "split" in self.options.methods:
                raise
            raise Unsupported(f"{engine_problem}; and {why}") from None

    @property
    def _least_saving(self) -> float:
        return 0.0 if self.options.is_forced else LEAST_SAVING

    def _most_sharing(self, batch: StackBatch) -> Sharing:
        return possible_sharing(batch) if "prefix" in self.options.methods else Sharing.NONE

    def _sharing(self, batch: StackBatch, verdict: Verdict) -> Sharing:
        if "prefix" not in self.options.methods:
            return Sharing.NONE
        outer = batch.outer
        is_coupled = self.info.has_unknown_head or batch.has_router_loss
        is_summed = self.caller.sums_over_rows and not is_coupled
        if not batch.info.is_causal:
            why = "the model's tokens see those after them"
        elif batch.identity is None:
            why = "the model gets more than ids, so equal ids need not be equal tokens"
        elif outer.foreign_code.embedding:
            why = f"a hook on {outer.foreign_code.embedding} may treat equal tokens differently"
        elif not is_summed and has_dropout(batch.stack):
            why = "shared tokens would share their dropout, which this loss may notice"
        elif not verdict.sharing:
            why = "the model's mask is not plainly causal, or its outputs changed when it shared"
        else:
            most = min(verdict.sharing, possible_sharing(batch))
            # Positions are shifted only if that lets tokens be shared.
            with suppress(NoWaste):
                if unique_tokens(batch, most, True, self._least_saving).shared:
                    return most
            return Sharing.NONE
        self.report.record_skipped({"prefix"}, Unsupported(why))
        return Sharing.NONE

    def _check_engine(self, batch: StackBatch, forward: Forward) -> Verdict:
        if self.options.methods.isdisjoint(_ENGINE):
            raise Unsupported("only splitting is asked for")
        layers.require_support(batch)
        return self._check_stack(batch, forward, StackCheck.engine)

    def _check_split(self, batch: StackBatch, forward: Forward) -> Verdict:
        if self.info.is_compiled:
            raise Unsupported("a compiled model would be compiled again for each part")
        return self._check_stack(batch, forward, StackCheck.split)

    def _check_stack(
        self, batch: StackBatch, forward: Forward, method: Callable[[StackCheck], Verdict]
    ) -> Verdict:
        settings = settings_of(batch.stack, batch.arguments_to_use(batch.returns_cache))
        key = method, batch.returns_cache, batch.has_context, settings
        trial = StackCheck(batch, forward, self.info.is_sharded)
        return self._once(batch.info.checks, key, batch.stack, lambda: method(trial))

    def _check_head(self, model: ModelCall, forward: Forward) -> Verdict:
        def run() -> Verdict:
            return check_head(model, forward, self.info.is_sharded)

        key = settings_of(model.model, model.arguments)
        return self._once(model.info.checks, key, model.model, run)

    def _once(
        self,
        known: dict[Hashable, Verdict],
        key: Hashable,
        module: Module,
        run: Callable[[], Verdict],
    ) -> Verdict:
        if key not in known:
            with without_effects(module, is_compiled=self.info.is_compiled):
                known[key] = run()
        if known[key].problem:
            raise Unsupported(known[key].problem)
        return known[key]
