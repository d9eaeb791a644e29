"""Runs a language modelling head once for each unique token, and gives all the logits."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from fastcollate.model.compaction.unique_tokens import UniqueTokens
from fastcollate.model.intercept import Call, Steps
from fastcollate.model.tensors import to_device

# Copying the logits into the batch's shape costs about this share of computing them.
_LEAST_SAVING = 0.1


def on_unique_tokens(
    tokens: UniqueTokens, kept: NDArray[np.bool_], columns: int, call: Call
) -> Steps:
    """Runs the head on the unique tokens of the last `columns`, and copies their logits back.

    All positions that are not `kept` hold the same zeros, so they count as one token.
    """
    if len(call.args) != 1 or call.args[0].shape[:-1] != (tokens.rows, columns):
        return (yield call)
    slots = np.where(kept, tokens.plan.slots.reshape(kept.shape), -1)[:, -columns:]
    _, firsts, places = np.unique(slots.ravel(), return_index=True, return_inverse=True)
    if len(firsts) > (1 - _LEAST_SAVING) * slots.size:
        return (yield call)
    states = call.args[0].flatten(0, 1)
    unique = states.index_select(0, to_device(firsts, states.device))
    logits = yield call._replace(args=(unique.unsqueeze(0),))
    return tokens.take(logits.squeeze(0), to_device(places.reshape(slots.shape), logits.device))
