"""Runs a few rows with one way and with none, and says how far the results lie apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import Module

from fastcollate.compaction.batches import mapped
from fastcollate.compaction.rehearsal import rehearsing
from fastcollate.compaction.ways import Choice, Usage
from fastcollate.protocols import Columns

# Gives a batch's loss, and then any other outputs that must stay the same.
Run: TypeAlias = Callable[[Columns, Choice, Usage], list[Tensor]]

# The gradients of so many weights, spread over the model, are compared, and so much of each.
_WEIGHTS, _ELEMENTS = 16, 2**18
# Keeps small gradients from vanishing in float16. A power of two rounds nothing.
_SCALE = 256.0


class Outcome(NamedTuple):
    values: list[Tensor]
    gradients: list[Tensor]
    usage: Usage

    def is_telling(self) -> bool:
        """Rows without a label have no loss to compare."""
        is_finite = all(one.isfinite().all() for one in (*self.values, *self.gradients))
        return is_finite and (not self.gradients or any(one.any() for one in self.gradients))


def attempt(
    all_models: Sequence[Module], run: Run, batch: Columns, choice: Choice, has_gradient: bool
) -> Outcome:
    usage, weights = Usage(), _weights(all_models[0]) if has_gradient else []
    # A loss may write into the batch.
    batch = mapped(batch, lambda column: column.clone() if torch.is_tensor(column) else column)
    with rehearsing(all_models, has_dropout=False), torch.set_grad_enabled(bool(weights)):
        values = run(batch, choice, usage)
        gradients = []
        if weights:
            gradients = torch.autograd.grad(values[0] * _SCALE, weights, materialize_grads=True)
    kept = [
        gradient.flatten()[:_ELEMENTS].to("cpu", torch.float32, copy=True) for gradient in gradients
    ]
    return Outcome([value.detach() for value in values], kept, usage)


def _weights(model: Module) -> list[Tensor]:
    """Matrices where there are any. An embedding's gradient is large and mostly zero."""
    tables = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding)}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    found = [
        weight for weight in trained if weight.ndim > 1 and id(weight) not in tables
    ] or trained
    # An odd step, since LoRA's matrices alternate, and at first one of each two has no gradient.
    return found[:: len(found) // _WEIGHTS | 1]


class Comparison(NamedTuple):
    # Of the gradient, or else of the outputs, relative to their norm.
    difference: float
    is_same: bool

    @classmethod
    def of(cls, found: Outcome, plain: Outcome) -> Comparison:
        is_exact = plain.usage.dtypes <= {"float32", "float64"} and plain.values[0].is_cpu
        # A GPU may multiply float32 as TF32, which is as precise as float16.
        tolerance = 1e-3 if is_exact else 0.1 if "bfloat16" in plain.usage.dtypes else 0.02
        of_values = [
            _relative([a], [b], 1e-4) for a, b in zip(found.values, plain.values, strict=True)
        ]
        whole = _relative(found.gradients, plain.gradients) if plain.gradients else max(of_values)
        differences = [whole, *of_values]
        if is_exact:
            # Wrong positions show first in the small gradients of attention.
            floor = 1e-3 * _norm(plain.gradients)
            pairs = zip(found.gradients, plain.gradients, strict=True)
            differences += [_relative([a], [b], floor) for a, b in pairs]
        is_same = all(difference <= tolerance for difference in differences)
        return cls(whole if is_same else max(differences), is_same)


def _norm(tensors: Sequence[Tensor]) -> float:
    return float(sum(float(tensor.float().norm()) ** 2 for tensor in tensors) ** 0.5)


def _relative(found: Sequence[Tensor], expected: Sequence[Tensor], floor: float = 1e-30) -> float:
    if [one.shape for one in found] != [one.shape for one in expected]:
        return float("inf")
    errors = [a.float() - b.float() for a, b in zip(found, expected, strict=True)]
    ratio = _norm(errors) / max(_norm(expected), floor, 1e-30)
    return ratio if ratio == ratio else float("inf")
