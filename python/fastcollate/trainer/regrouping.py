"""Brings the answers to one prompt into one micro-batch, where they can share it.

GRPO and RLOO shuffle them apart. Rows only move between the micro-batches of one optimizer step,
so under a loss that adds up its rows, the step's gradient stays the same.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from fastcollate.base import private_api
from fastcollate.base.protocols import Columns
from fastcollate.trainer.known_trainers import ONLINE, is_among, is_defined_by

if TYPE_CHECKING:
    from transformers import Trainer

# These losses have the same divisor in every micro-batch. "bnpo" divides by a micro-batch's tokens.
_ADDITIVE = {"grpo", "sapo", "dr_grpo", "luspo", "dapo", "cispo", "vespo"}
_PER_ROW = {"prompt_ids", "prompt_mask", "advantages", "old_logps", "num_items_in_batch"}
# trl cuts these columns to each micro-batch's longest answer. Their padding is masked.
_PER_ANSWER_TOKEN = {"completion_ids", "completion_mask", "tool_mask", "sampling_mask"}
_PER_ANSWER_TOKEN |= {f"{policy}_per_token_logps" for policy in ("old", "ref", "sampling")}


def obstacle(trainer: Trainer) -> str | None:
    """Why the gradient would depend on which rows share a micro-batch."""
    has_stock_batches = is_defined_by(ONLINE, trainer, private_api.PREPARE_INPUTS.name)
    if not (is_among(ONLINE, trainer) and has_stock_batches):
        return "the trainer has a loss of its own"
    if (loss_type := getattr(trainer, "loss_type", "grpo")) not in _ADDITIVE:
        return f"the loss {loss_type!r} is a mean over each micro-batch's tokens"
    if getattr(trainer, "top_entropy_quantile", 1) < 1:
        return "top_entropy_quantile is taken over each micro-batch"
    if private_api.HAS_ENTROPY_BONUS.of(trainer, False):
        return "the entropy bonus is a mean over each micro-batch's tokens"
    if trainer.aux_loss_enabled:
        return "the router's loss couples a micro-batch's rows"
    return None


def regrouped(batches: list[Columns], multiple: int | None) -> list[Columns]:
    """The same rows in as many micro-batches, sorted so that equal prompts are together.

    Batches with columns that we don't know, such as images, stay as they are.
    """
    first = batches[0]
    is_known = first.keys() <= _PER_ROW | _PER_ANSWER_TOKEN
    if len(batches) < 2 or not is_known or len({len(one["prompt_ids"]) for one in batches}) > 1:
        return batches
    width = max(one["completion_ids"].shape[1] for one in batches)
    whole = {
        name: torch.cat([_widened(name, one[name], width) for one in batches])
        for name, column in first.items()
        if getattr(column, "ndim", 0)
    }
    order = whole["prompt_ids"].unique(dim=0, return_inverse=True)[1].argsort(stable=True)
    found = []
    for rows in order.chunk(len(batches)):
        used = whole["completion_mask"][rows].any(0).nonzero()
        length = int(used[-1]) + 1 if len(used) else 1
        length += -length % (multiple or 1)
        columns = {
            name: column[rows, :length] if name in _PER_ANSWER_TOKEN else column[rows]
            for name, column in whole.items()
        }
        found.append(first | columns)
    return found


def _widened(name: str, column: Tensor, width: int) -> Tensor:
    if name not in _PER_ANSWER_TOKEN:
        return column
    return functional.pad(column, (*[0, 0] * (column.ndim - 2), 0, width - column.shape[1]))
