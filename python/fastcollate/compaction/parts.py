"""One call of a stack as several smaller ones, and their outputs as the one call's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from fastcollate import _native
from fastcollate.compaction.anatomy import Stack
from fastcollate.compaction.prices import Price
from fastcollate.compaction.ways import LAYOUTS, Choice, Unsuited, Usage
from fastcollate.leaks import models
from fastcollate.protocols import Column, Columns

_CONTEXT = ("encoder_hidden_states", "encoder_attention_mask")
_WORDS = {
    "split": "splits the rows by length",
    "join": "joins the rows",
    "prefix": "computes shared prefixes once",
}


class Request(NamedTuple):
    """The core's `Options`."""

    ways: list[str]
    time: Price
    memory: Price
    least_gain: float | None
    is_one_part: bool
    mask_width: int | None
    is_causal: bool


def plan_for(
    stack: Stack, choice: Choice, columns: Mapping[str, Tensor], attended: Tensor, read: Tensor
) -> _native.CompactPlan | None:
    """`columns` has the tensors of the call. `read` marks the outputs with a label, if known."""
    if stack.stable_width is not None and attended.shape[1] > stack.stable_width:
        raise Unsuited("this model's RoPE depends on the width of so wide a batch")
    ways: list[str] = [way for way in LAYOUTS if way in choice.ways]
    # A block mask turns off SDPA's flash kernel, at a cost that has not been measured.
    if not (stack.prices.is_on_cpu or choice.is_forced or stack.mask_width is None):
        ways = [way for way in ways if way == "split"]
    ids = None
    if "prefix" in ways and columns.keys() - {"attention_mask"} == {"input_ids"}:
        ids = np.ascontiguousarray(columns["input_ids"].cpu().numpy(), np.int64)
    request = Request(
        ways,
        stack.prices.time,
        Price(0.0, 0.0, 0.0) if choice.is_trial else stack.prices.memory,
        None if choice.is_forced else stack.prices.least_gain,
        choice.is_one_part,
        stack.mask_width,
        stack.is_causal,
    )
    context = columns.get(_CONTEXT[1])
    if context is None and _CONTEXT[0] in columns:
        context = torch.ones(columns[_CONTEXT[0]].shape[:2])
    marks = [None if mask is None else _marks(mask) for mask in (read, context)]
    return _native.plan_parts(_marks(attended), marks[0], ids, marks[1], request)


def _marks(mask: Tensor) -> NDArray[np.uint8]:
    return np.ascontiguousarray(mask.bool().cpu().numpy()).view(np.uint8)


def describe(plan: _native.CompactPlan) -> str:
    count = len(plan.parts)
    parts = f"{count} parts" if count > 1 else "one part"
    return f"{_WORDS[plan.way]}, in {parts} (estimated {plan.gain:.1f}× faster)"


class Division:
    """Raises `Unsuited` if the call can't be divided, or is best left whole."""

    def __init__(
        self, stack: Stack, arguments: Columns, labelled: Tensor | None, choice: Choice
    ) -> None:
        self._stack, self._choice = stack, choice
        self._tensors, self._settings = _sorted(arguments, stack)
        main: Tensor = self._tensors.get("input_ids", self._tensors.get("inputs_embeds"))
        self._shape, self._device = main.shape[:2], main.device
        if labelled is not None and labelled.shape != self._shape:
            labelled = None
        attended = self._attended(labelled)
        plan = plan_for(stack, choice, self._tensors, attended, labelled)
        if plan is None:
            raise Unsuited("no plan for these rows is both exact and smaller")
        self.plan = plan

    def _attended(self, labelled: Tensor | None) -> Tensor:
        mask, positions = self._tensors.get("attention_mask"), self._tensors.get("position_ids")
        attended = torch.ones(self._shape, dtype=torch.bool) if mask is None else mask.cpu()
        if mask is not None and not ((attended == 0) | (attended == 1)).all():
            raise Unsuited("the attention mask has other values than 0 and 1")
        attended = attended.bool()
        if (
            positions is not None
            and ((positions.cpu().diff() != 1) & attended[:, 1:] & attended[:, :-1]).any()
        ):
            raise Unsuited("the rows are packs already")
        if _CONTEXT[0] in self._tensors and labelled is not None and self._choice.is_loss_only:
            # A decoder seldom gets a mask. Its padding is what follows its last label.
            is_needed = labelled.cpu().flip(1).cumsum(1).flip(1) > 0
            is_needed[:, 0] = True
            attended = attended & is_needed
        return attended

    def arguments(self, module: Module, part: _native.Part) -> Columns:
        sources = torch.from_numpy(part.sources).to(self._device)
        rows, columns = sources // self._shape[1], sources % self._shape[1]
        found = dict(self._settings)
        for name, tensor in self._tensors.items():
            is_context = name in _CONTEXT
            found[name] = (
                tensor[rows[:, 0], : part.context] if is_context else tensor[rows, columns]
            )
        if "use_cache" in self._stack.parameters:
            found["use_cache"] = False
        is_split = self.plan.way == "split"
        has_moved = not is_split or part.sources[0, 0] % self._shape[1] > 0
        if has_moved and "position_ids" in self._stack.parameters:
            found["position_ids"] = self._positions()[rows, columns]
        return found if is_split else found | self._boundaries(module, part)

    def _positions(self) -> Tensor:
        """Those that the model gives the padded batch."""
        if "position_ids" in self._tensors:
            return self._tensors["position_ids"]
        first = self._stack.first_position
        if first and "input_ids" in self._tensors:  # RoBERTa doesn't count its pad token.
            is_token = self._tensors["input_ids"] != first - 1
            return is_token.cumsum(1) * is_token + (first - 1)
        return torch.arange(first, first + self._shape[1], device=self._device).expand(self._shape)

    def _boundaries(self, module: Module, part: _native.Part) -> Columns:
        if part.hidden is None:
            offsets = torch.tensor(part.offsets, dtype=torch.int32)
            longest, offsets = int(offsets.diff().max()), offsets.to(self._device)
            found = {"attention_mask": None, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
            return found | {"max_length_q": longest, "max_length_k": longest}
        hidden = torch.from_numpy(part.hidden).to(self._device)
        if self._choice.has_flat_mask:
            return {"attention_mask": hidden == 0}
        dtype = getattr(torch, models.mask_dtype(module))
        return {"attention_mask": hidden[:, None].to(dtype).mul_(torch.finfo(dtype).min)}

    def merge(self, module: Module, outputs: Sequence[Column], usage: Usage) -> Column:
        """Positions that no part has are zero."""
        if not isinstance(outputs[0], Mapping):
            raise TypeError("the model's stack returns a tuple, not a ModelOutput")
        is_kept = self.plan.slots >= 0
        indices = np.flatnonzero(is_kept), self.plan.slots[is_kept], ~is_kept

        def restored(parts: Sequence[Tensor]) -> Tensor:
            """From a row for each slot of each part, to one for each position of the batch."""
            flat = torch.cat(list(parts))
            kept, slots, is_dropped = (torch.from_numpy(x).to(flat.device) for x in indices)
            whole = flat.new_zeros(len(is_dropped), flat.shape[1])
            whole = whole.index_copy_(0, kept, flat.index_select(0, slots))
            if whole.requires_grad:
                whole.register_hook(lambda gradient: _note_misses(gradient, is_dropped, usage))
            return whole

        def states(parts: Sequence[Tensor]) -> Tensor:
            return restored([part.flatten(0, 1) for part in parts]).unflatten(0, self._shape)

        fields: Columns = {}
        for name in outputs[0]:
            parts = [output[name] for output in outputs]
            if name == "last_hidden_state":
                fields[name] = states(parts)
            elif name == "hidden_states":
                fields[name] = tuple(map(states, zip(*parts, strict=True)))
            elif name == "router_logits":
                fields[name] = tuple(map(restored, zip(*parts, strict=True)))
            elif name == "pooler_output":
                fields[name] = self._pooled(module, parts, fields["last_hidden_state"])
            else:
                raise TypeError(f"the model's stack returns {name}, which can't be put back")
        return type(outputs[0])(**fields)

    def _pooled(self, module: Module, parts: Sequence[Tensor], states: Tensor) -> Tensor:
        if self.plan.way != "split":
            return module.pooler(states)
        firsts = np.concatenate([part.sources[:, 0] for part in self.plan.parts])
        return torch.cat(list(parts))[torch.from_numpy(firsts.argsort()).to(states.device)]


def _note_misses(gradient: Tensor | None, is_dropped: Tensor, usage: Usage) -> None:
    if gradient is not None:
        # Not `!= 0`, which the NaN of a step that overflowed in float16 would pass.
        is_read = (gradient.amax(1) > 0) | (gradient.amin(1) < 0)
        usage.misses.append((is_read & is_dropped).any())


def _sorted(arguments: Columns, stack: Stack) -> tuple[dict[str, Tensor], Columns]:
    """A call's tensors that have a line for each row, and its arguments that all parts share."""
    given = {name: value for name, value in arguments.items() if value is not None}
    main: Tensor = given.get("input_ids", given.get("inputs_embeds"))
    if not torch.is_tensor(main) or main.ndim != 3 - ("input_ids" in given):
        raise Unsuited("the model's stack gets no lines of tokens")
    if given.get("output_attentions"):
        raise Unsuited("the model is asked for its attention weights")
    tensors, settings, (rows, width) = {}, {}, main.shape[:2]
    for name, value in given.items():
        shape: tuple[int, ...] = tuple(value.shape) if torch.is_tensor(value) else ()
        if isinstance(value, bool | int | float | str) or (torch.is_tensor(value) and not shape):
            settings[name] = value
        elif name == "position_ids" and shape == (1, width):
            tensors[name] = value.expand(rows, width)
        elif name.endswith(("attention_mask", "position_ids")) and len(shape) != 2:
            raise Unsuited(f"the model's {name} has {len(shape)} axes")
        elif shape[:2] == (rows, width) or (name in _CONTEXT and shape[:1] == (rows,)):
            tensors[name] = value
        elif shape and name not in stack.parameters and not name.startswith("cu_seq_lens"):
            # A column for the loss, such as a reward's margin, which `**kwargs` swallows.
            settings[name] = value
        else:
            raise Unsuited(f"the model's stack gets {name}, which has no value for each token")
    return tensors, settings
