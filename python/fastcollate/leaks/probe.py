"""Runs a torch model on a sample: packed, with some documents changed, and each one alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from fastcollate.leaks.sample import Document, Sample

# Documents that are also run alone. All are checked for leaks.
_MOST_ALONE = 16


class _Reached(Exception):
    """Ends a forward pass before the head, whose logits can be larger than all the rest."""

    def __init__(self, states: Any) -> None:
        self.states = states


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients. The modules' modes and torch's generator are put back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def ordinary_ids(model: Any) -> range:
    """Special tokens lie at either end of a vocabulary."""
    if hasattr(model, "get_input_embeddings"):
        model = model.get_input_embeddings()
    for module in model.modules():
        if size := getattr(module, "num_embeddings", 0):
            return range(size // 4, size // 2 + 1)
    raise ValueError("found no embedding in the model to make up tokens for; pass rows=")


def first_position(model: Any) -> int:
    """RoBERTa and its kin count on from the padding's index in their table of positions."""
    tables = (getattr(module, "position_embeddings", None) for module in model.modules())
    indices = (getattr(table, "padding_idx", None) for table in tables)
    return next((int(index) + 1 for index in indices if index is not None), 0)


def _distance(found: Any, expected: Any) -> float:
    ratio = float((found - expected).norm() / expected.norm().clamp(min=1e-30))
    return ratio if np.isfinite(ratio) else float("inf")


class Probe:
    def __init__(self, model: Any, sample: Sample) -> None:
        self._model = model
        bodies = (m.base_model for m in model.modules() if hasattr(type(m), "base_model_prefix"))
        self._body = next(bodies, None)
        self.documents = sample.documents
        device = next(model.parameters()).device
        self.inputs = {
            name: torch.as_tensor(column, device=device) if hasattr(column, "shape") else column
            for name, column in sample.batch.items()
            if not isinstance(column, list)
        }
        self.labels = self.inputs.pop("labels", None)
        self._alone = [self._run(self._only(one)) for one in self.documents[:_MOST_ALONE]]

        # Rounding: how far outputs may move when the same sums are done in another order.
        self.tolerance = max(5e-4, 16 * self._precision())
        # Changing other documents changes no shape, so it moves nothing at all, unless tokens are
        # routed to experts in groups.
        has_experts = any("expert" in name for name, _ in model.named_modules())
        self.leak_tolerance = self.tolerance if has_experts else 1e-5

    def _run(self, inputs: Mapping[str, Any]) -> Any:
        def stop(module: Any, arguments: Any, output: Any) -> None:
            raise _Reached(output)

        with ExitStack() as hooks:
            if self._body is not None:
                hooks.enter_context(self._body.register_forward_hook(stop))
            try:
                output = self._model(**inputs)
            except _Reached as reached:
                output = reached.states
        if isinstance(output, Mapping):
            output = tuple(output.values())
        states = output if isinstance(output, torch.Tensor) else output[0]
        if states.shape[:2] != inputs["input_ids"].shape:
            raise ValueError(
                f"the model's output has shape {tuple(states.shape)}, not one item for each token; "
                "pass the part of the model that comes before pooling"
            )
        return states.float()

    def _only(self, document: Document) -> dict[str, Any]:
        names = [name for name in ("input_ids", "token_type_ids") if name in self.inputs]
        return {name: self.inputs[name][document][None] for name in names}

    def _precision(self) -> float:
        """Of the coarsest type that the model computes in. Autocast does not show in weights."""
        dtypes = {torch.float32}

        def note(module: Any, arguments: Any, output: Any) -> None:
            if isinstance(output, torch.Tensor) and output.is_floating_point():
                dtypes.add(output.dtype)

        with ExitStack() as hooks:
            for module in self._model.modules():
                hooks.enter_context(module.register_forward_hook(note))
            self._run(self._only(self.documents[0]))
        # A GPU may multiply float32 as TF32, which is as precise as float16.
        if self.inputs["input_ids"].is_cuda:
            dtypes.add(torch.float16)
        return float(max(torch.finfo(dtype).eps for dtype in dtypes))

    def _other_ids(self, ids: Any) -> Any:
        known = torch.cat([self.inputs["input_ids"][one] for one in self.documents]).unique()
        usual = known[len(known) // 2]
        return torch.where(ids == usual, known[0] if len(known) > 1 else usual ^ 1, usual)

    def is_causal(self) -> bool:
        """Whether a token's output is the same whatever follows it."""
        ids = self.inputs["input_ids"][self.documents[0]][None, :1]
        other = self._other_ids(ids)
        first, second = (self._run({"input_ids": torch.cat([ids, x], 1)}) for x in (ids, other))
        return _distance(first[0, 0], second[0, 0]) <= self.leak_tolerance

    def measure(self, inputs: Mapping[str, Any]) -> tuple[float, float]:
        """How far a document's output moves when its neighbours change, and when they are gone."""
        states = self._run(inputs)
        pairs = zip(self.documents, self._alone, strict=False)
        difference = max(_distance(states[one], alone[0]) for one, alone in pairs)
        influence = 0.0
        for parity in (0, 1):
            ids = inputs["input_ids"].clone()
            for one in self.documents[parity::2]:
                ids[one] = self._other_ids(ids[one])
            changed = self._run({**inputs, "input_ids": ids})
            for one in self.documents[1 - parity :: 2]:
                influence = max(influence, _distance(changed[one], states[one]))
        return influence, difference

    def positions(self, first: int) -> Any:
        positions = torch.full_like(self.inputs["input_ids"], first)
        for one in self.documents:
            positions[one] += torch.arange(len(positions[one]), device=positions.device)
        return positions

    def has_positions(self, first: int | None) -> bool:
        """Whether each document's positions count from `first`, or from any one number."""
        given = self.inputs.get("position_ids")
        if given is None or given.shape != self.inputs["input_ids"].shape:
            return False
        expected = self.positions(int(given[self.documents[0]][0]) if first is None else first)
        return all(bool((given[one] == expected[one]).all()) for one in self.documents)

    def block_mask(self, is_causal: bool) -> Any:
        """For the documents wherever this batch has them, which need not be where ours would."""
        numbers = torch.zeros_like(self.inputs["input_ids"])
        for number, one in enumerate(self.documents, 1):
            numbers[one] = number
        sees = (numbers[:, :, None] == numbers[:, None, :])[:, None]
        return torch.where(sees.tril() if is_causal else sees, 0.0, torch.finfo(torch.float32).min)

    def labels_cross(self) -> bool:
        """Whether a document's first token is to be predicted from the document before it."""
        ids = self.inputs["input_ids"]
        if getattr(self.labels, "shape", None) != ids.shape:
            return False
        ends = {(one.line, one.tokens.stop) for one in self.documents}
        starts = ends & {(one.line, one.tokens.start) for one in self.documents}
        return any(bool(self.labels[start] == ids[start]) for start in starts)
