"""Checks that a language modelling head may skip the positions that have no label."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcollate.model.causality import shifts_labels
from fastcollate.model.compaction.calls import IGNORED, ModelCall
from fastcollate.model.compaction.checking import NOISES, Verdict, attempt, flags, made_up_ids
from fastcollate.model.compaction.compact_options import Caller, Unsupported
from fastcollate.model.compaction.sparse import Selection
from fastcollate.model.compare import relative_difference, rounding_error
from fastcollate.model.intercept import Call, Steps, intercepting, unchanged


def check_head(real: ModelCall, forward: Callable[..., Any], is_sharded: bool) -> Verdict:
    """Finds how far the model's loss shifts the labels, and checks that "sparse" gives that loss.

    Call it within `without_effects`. The hidden states that predict no label are set to NaN, so the
    loss is finite only if it uses none of them. That answer does not depend on precision.
    """
    *others, stack = (real.model.get_submodule(one.name) for one in real.info.stacks)

    def loss(arguments: dict[str, Any], change: Callable[[Any], Any]) -> Any:
        def changing(call: Call) -> Steps:
            return change((yield call))

        with intercepting({**dict.fromkeys(others, unchanged), stack: changing}):
            return forward(**arguments)

    def compare(shift: int) -> Verdict:
        sample = ModelCall(real.model, real.info, _head_sample(real, forward), Caller())
        is_read = (sample.arguments["labels"] != IGNORED).roll(-shift, 1)
        is_read[:, is_read.shape[1] - shift :] = False

        def poison(output: Any) -> Any:
            states = output["last_hidden_state"]
            is_unread = ~is_read[..., None].to(states.device)
            output["last_hidden_state"] = states.masked_fill(is_unread, float("nan"))
            return output

        expected = loss(sample.arguments, poison)["loss"]
        if not expected.isfinite().all():
            raise Unsupported("the model's loss reads positions that have no label")
        selection = Selection(sample, shift)
        found = selection.restore(loss(selection.arguments, selection.select))["loss"]
        difference = relative_difference(found, expected)
        weight = real.model.get_output_embeddings().weight
        if difference > NOISES * max(rounding_error(expected), rounding_error(weight)):
            raise Unsupported(f"the loss differs from the plain batch's by {difference:.0e}")
        return Verdict(None, difference, shift=shift)

    likely = int(shifts_labels(real.model))
    try:
        return attempt(lambda: compare(likely), is_sharded)
    except Unsupported as why:
        problem = str(why)
    try:
        return attempt(lambda: compare(1 - likely), is_sharded)
    except Unsupported:
        return Verdict(problem)


def _head_sample(real: ModelCall, forward: Callable[..., Any]) -> Call:
    """A call with two made-up rows, whose labels differ in number and include the first column."""
    labels = real.arguments["labels"]
    is_labelled = torch.tensor([[1, 0, 1, 1, 0, 0], [0, 0, 0, 1, 0, 1]], dtype=torch.bool)
    ids = made_up_ids(real.model.get_submodule(real.info.stacks[-1].name), 12).view(2, 6)
    arguments: dict[str, Any] = flags(real.arguments)
    arguments["labels"] = ids.flip(1).masked_fill(~is_labelled, IGNORED).to(labels)
    ids, name = ids.to(labels.device), real.model.main_input_name
    if name != "input_ids" and isinstance(real.arguments.get(name), Tensor):  # Such as audio.
        arguments[name] = real.arguments[name][[0, 0]]
    else:
        arguments |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        types = (name for name in real.arguments if name.endswith("token_type_ids"))
        arguments |= dict.fromkeys(types, torch.zeros_like(ids))
    return Call(forward, (), arguments)
