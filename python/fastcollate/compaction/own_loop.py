"""`compact` in a loop that a user wrote."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module

from fastcollate.compaction.dry_run import needs_one_part
from fastcollate.compaction.model_info import RootInfo
from fastcollate.compaction.options import Caller, CompactOptions, Unsupported
from fastcollate.compaction.report import Log, Report


@contextmanager
def compacting_in_loop(model: Module, labels: object) -> Iterator[None]:
    info, options, report = RootInfo.of(model), CompactOptions(), Report()
    if info.obstacle:
        report.refuse(options.methods, Unsupported(info.obstacle))
        yield
    else:
        # It imports transformers, which a model without any of its parts doesn't need.
        from fastcollate.compaction.compactor import Compactor

        caller = Caller(reads_only_loss=True, needs_one_part=needs_one_part(model), labels=labels)
        with Compactor(model, options, caller, report).active():
            yield
    info.checks.setdefault("log", Log()).write(report, "In this loop")
