"""Runs a torch model on a sample: packed, with some documents changed, and each one alone."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.base.known_columns import MEDIA
from fastcollate.base.protocols import Column, Columns
from fastcollate.model import causality, properties
from fastcollate.model.compare import overall_difference
from fastcollate.model.leaks.sample import Document, Sample

# What a model raises at an input that it does not take.
REFUSALS = (AttributeError, TypeError, ValueError, RuntimeError, IndexError)
# About how many documents are also run alone. All are checked for leaks.
_MOST_ALONE = 16
# A sliding window changes only a document's last tokens, so this many are also compared separately.
_TAIL = 64


class _Reached(Exception):
    """Ends a forward pass before the head, whose logits can be larger than all the rest."""

    def __init__(self, states: object) -> None:
        self.states = states


def _on(device: torch.device, columns: Mapping[str, Column]) -> Columns:
    """The columns that a model could take, with arrays as tensors on `device`."""
    inputs = {}
    for name, column in columns.items():
        if isinstance(column, Mapping):
            inputs[name] = _on(device, column)
        elif hasattr(column, "shape"):
            inputs[name] = torch.as_tensor(column, device=device)
        elif not isinstance(column, list | None):
            inputs[name] = column
    return inputs


class Probe:
    def __init__(self, model: Module, sample: Sample) -> None:
        self._model, self.sample = model, sample
        bodies = (m.base_model for m in model.modules() if hasattr(type(m), "base_model_prefix"))
        self._body = next(bodies, None)
        self.documents = sample.documents
        device = next(model.parameters()).device
        # Documents are compared as text, since an image can't be told from its neighbour's.
        self.inputs = _on(device, {k: v for k, v in sample.batch.items() if k not in MEDIA})
        positions: Tensor = self.inputs.get("position_ids")
        if getattr(positions, "shape", ())[:-2] == (4,):
            self.inputs["position_ids"] = positions[:1].expand_as(positions)
        self.labels: Tensor = self.inputs.pop("labels", None)
        self.has_wrong_mask_dtype = self._fit_mask()
        lengths = [one.tokens.stop - one.tokens.start for one in self.documents]
        self.longest: int = max(lengths)
        chosen = self.documents[:: 1 + len(lengths) // _MOST_ALONE]
        chosen.append(self.documents[lengths.index(self.longest)])
        self._alone = [
            (one, self._run(self._only(one))[0]) for one in self.documents if one in chosen
        ]

        # Rounding: how far outputs may move when the same sums are done in another order.
        self.tolerance = max(5e-4, 16 * self._precision())
        # Changing other documents' tokens changes no shape, so even the rounding stays the same,
        # unless tokens are routed to experts in groups.
        has_experts = any("expert" in name for name, _ in model.named_modules())
        self.leak_tolerance = self.tolerance if has_experts else 1e-5

    def _fit_mask(self) -> bool:
        """Gives a block mask the model's dtype, and says whether it had to."""
        mask: Tensor = self.inputs.get("attention_mask")
        if getattr(mask, "ndim", 0) != 4:
            return False
        if properties.uses_flash(self._model):
            raise ValueError(
                "flash attention can't take a block mask; leave block_mask out, and pass "
                "return_flash_attn_kwargs=True"
            )
        dtype = getattr(torch, properties.mask_dtype(self._model))
        # Autocast converts the mask itself.
        if (
            mask.dtype == dtype
            or not mask.is_floating_point()
            or properties.is_autocast(self._model)
        ):
            return False
        self.inputs["attention_mask"] = mask.to(dtype).clamp(min=torch.finfo(dtype).min)
        return True

    def _run(self, inputs: Mapping[str, Column]) -> Tensor:
        def stop(module: Module, arguments: object, output: object) -> None:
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
        if states.ndim == 3 and states.shape[1] > inputs["input_ids"].shape[1]:
            raise ValueError(
                "the model puts tokens of its own before each line, as prompt tuning does, so only "
                "a pack's first document would follow them. Pad its rows instead of packing them: "
                "with attach, pass max_tokens in place of pack"
            )
        if states.shape[:2] != inputs["input_ids"].shape:
            raise ValueError(
                f"the model's output has shape {tuple(states.shape)}, not one item for each token; "
                "pass the part of the model that comes before pooling"
            )
        return states.float()

    def _only(self, document: Document) -> Columns:
        names = [name for name in ("input_ids", "token_type_ids") if name in self.inputs]
        return {name: self.inputs[name][document][None] for name in names}

    def _precision(self) -> float:
        """The machine epsilon of the coarsest dtype that the model computes in.

        It is found by running the model, since autocast does not show in the weights.
        """
        dtypes = {torch.float32}

        def note(module: Module, arguments: object, output: object) -> None:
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

    def _other_ids(self, ids: Tensor) -> Tensor:
        known = torch.cat([self.inputs["input_ids"][one] for one in self.documents]).unique()
        usual = known[len(known) // 2]
        return torch.where(ids == usual, known[0] if len(known) > 1 else usual ^ 1, usual)

    def is_causal(self) -> bool:
        ids = self.inputs["input_ids"][self.documents[0]][None, :1]
        return causality.behaves_causally(self._run, ids, self._other_ids(ids), self.leak_tolerance)

    def measure(self, inputs: Mapping[str, Column]) -> tuple[float, float]:
        """How far a document's output moves when its neighbours change, and when they are gone."""
        states = self._run(inputs)
        difference = max(
            overall_difference(states[one][start:], alone[start:])
            for one, alone in self._alone
            for start in (0, -_TAIL)
        )
        influence = 0.0
        for parity in (0, 1):
            ids = inputs["input_ids"].clone()
            for one in self.documents[parity::2]:
                ids[one] = self._other_ids(ids[one])
            changed = self._run({**inputs, "input_ids": ids})
            for one in self.documents[1 - parity :: 2]:
                influence = max(influence, overall_difference(changed[one], states[one]))
        return influence, difference

    def matches(self, inputs: Mapping[str, Column]) -> bool:
        influence, difference = self.measure(inputs)
        return influence <= self.leak_tolerance and difference <= self.tolerance

    def _positions(self, first: int) -> Tensor:
        positions = torch.full_like(self.inputs["input_ids"], first)
        for one in self.documents:
            positions[one] += torch.arange(len(positions[one]), device=positions.device)
        return positions

    def has_positions(self, first: int | None) -> bool:
        """Whether each document's positions count from `first` or, for `None`, from one number."""
        given: Tensor = self.inputs.get("position_ids")
        given = given[0] if getattr(given, "ndim", 0) == 3 else given
        if given is None or given.shape != self.inputs["input_ids"].shape:
            return False
        expected = self._positions(int(given[self.documents[0]][0]) if first is None else first)
        return all(bool((given[one] == expected[one]).all()) for one in self.documents)

    def needs_first_position(self) -> bool:
        """Whether the model's positions start above 0, as RoBERTa's do, and this batch's don't.

        A document alone shows that exactly. In a pack, the error could pass for rounding in half
        precision.
        """
        first = properties.first_position(self._model)
        if not first or self.has_positions(first):
            return False
        one, expected = self._alone[0]
        try:
            found = self._run(self._only(one) | {"position_ids": self._positions(first)[one][None]})
        except REFUSALS:
            return False
        return overall_difference(found[0], expected) <= self.leak_tolerance

    def layout(self) -> dict[str, object]:
        """The options of `Packed` that give the columns that this batch has."""
        is_blocked = getattr(self.inputs.get("attention_mask"), "ndim", 0) == 4
        kind = "causal" if self.is_causal() else "bidirectional"
        return {
            "position_ids_start": properties.first_position(self._model),
            "return_flash_attn_kwargs": "cu_seq_lens_q" in self.inputs,
            "return_seq_idx": "seq_idx" in self.inputs,
            "block_mask": kind if is_blocked else None,
            "mask_dtype": properties.mask_dtype(self._model),
        }

    def inputs_with(self, layout: Mapping[str, object]) -> Columns:
        """The inputs as these options of `Packed` would make them, with the documents unmoved."""
        inputs, ids = dict(self.inputs), self.inputs["input_ids"]
        # A line's padding counts as one more document.
        starts = torch.zeros_like(ids, dtype=torch.bool)
        starts[:, 0] = True
        for line, tokens in self.documents:
            starts[line, tokens.start] = starts[line, tokens.stop : tokens.stop + 1] = True
        numbers = (starts.flatten().cumsum(0) - 1).view_as(ids)
        if isinstance(first := layout.get("position_ids_start"), int):
            inputs["position_ids"] = self._positions(first)
        if layout.get("return_seq_idx"):
            inputs["seq_idx"] = numbers.int()
        if layout.get("return_flash_attn_kwargs"):
            lengths = numbers.flatten().bincount()
            offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
            inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets)
            inputs |= dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max()))
        if "block_mask" in layout:
            inputs.pop("attention_mask", None)
        if kind := layout.get("block_mask"):
            sees = (numbers[:, :, None] == numbers[:, None, :])[:, None]
            dtype = getattr(torch, str(layout["mask_dtype"]))
            hidden = ~(sees.tril() if kind == "causal" else sees)
            mask = torch.zeros_like(hidden, dtype=dtype)
            inputs["attention_mask"] = mask.masked_fill_(hidden, torch.finfo(dtype).min)
        return inputs

    def labels_cross(self) -> bool:
        """Whether a document's first token is to be predicted from the document before it."""
        ends = {(one.line, one.tokens.stop) for one in self.documents}
        starts = ends & {(one.line, one.tokens.start) for one in self.documents}
        return self.sample.labels_copy_ids() and any(self.labels[at] != -100 for at in starts)
