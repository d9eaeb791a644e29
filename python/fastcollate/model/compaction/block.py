"""Compacts the calls of a model in a block of the user's own code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch.nn import Module

from fastcollate.model.compaction.compact_options import Caller, CompactOptions, Unsupported
from fastcollate.model.compaction.compact_report import CompactReport, Log
from fastcollate.model.dry_run import needs_one_part
from fastcollate.model.structure import RootInfo


@contextmanager
def block(model: Module, options: CompactOptions, caller: Caller) -> Iterator[CompactReport]:
    info, report = RootInfo.of(model), CompactReport()
    if info.obstacle:
        report.record_skipped(options.methods, Unsupported(info.obstacle))
        yield report
    else:
        # This module imports transformers, which is not needed if the model holds none of its
        # models.
        from fastcollate.model.compaction.compactor import Compactor

        caller = replace(caller, may_replay=True, needs_one_part=needs_one_part(model))
        with Compactor(model, options, caller, report).active():
            yield report
    info.checks.setdefault("log", Log()).write(report, "In your code")
