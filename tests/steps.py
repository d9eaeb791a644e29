"""One forward and backward pass of a model, as it is and under `compact`."""

import copy
from typing import NamedTuple

import torch

import fastcollate as fc
from compacting import counting
from fastcollate.model.compaction.compact_options import Caller, CompactOptions
from fastcollate.model.compaction.compact_report import CompactReport
from fastcollate.model.compaction.compactor import Compactor


class Step(NamedTuple):
    loss: float
    gradient: torch.Tensor
    # The positions that the linear maps were given in the forward pass.
    work: int


def _own_loss(model, batch):
    return model(**batch).loss


def step(model, batch, loss=_own_loss):
    model.zero_grad()
    torch.manual_seed(0)
    with counting() as counts:
        value = loss(model, copy.deepcopy(dict(batch)))
    value.backward()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in weights]
    gradients = [getattr(one, "full_tensor", one.detach)().flatten().float() for one in gradients]
    return Step(value.item(), torch.cat(gradients), sum(counts))


def step_in_loop(model, batch, loss=_own_loss):
    def compacted(model, batch):
        return sum(loss(model, part) * weight for part, weight in fc.compact(model, batch))

    return step(model, batch, compacted)


def forced_step(model, batch, loss=_own_loss):
    """With every method that is exact, however little it saves. Also gives the report."""
    report = CompactReport()
    with Compactor(
        model, CompactOptions(is_forced=True), Caller(reads_only_loss=True), report
    ).active():
        return step(model, batch, loss), report


def difference(found, expected):
    return float((found.gradient - expected.gradient).norm() / expected.gradient.norm())


def assert_same(found, expected, tolerance=1e-4, note=None):
    assert abs(found.loss - expected.loss) <= tolerance * abs(expected.loss), note
    assert difference(found, expected) <= tolerance, note


def share_of_work(model, batch, loss=_own_loss, tolerance=1e-4):
    """Asserts that the first step and the next are exact. The first may include the check."""
    expected = step(model, batch, loss)
    for _ in range(2):
        found = step_in_loop(model, batch, loss)
        assert_same(found, expected, tolerance)
    return found.work / expected.work
