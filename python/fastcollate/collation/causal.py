"""Labels for next-token prediction, and the guards against training on the wrong tokens."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.collation.pad_options import Warn

PROMPT_MASKS = ("assistant_masks", "completion_mask")


def prompt_notice(name: str) -> str:
    return (
        f"column {name!r} does not affect the labels, so the loss covers the prompt too. "
        f"Pass loss_mask={name!r} to train only where it is 1, or remove the column"
    )


def label(
    padded: _native.Padded,
    pad_id: int | None,
    keep_labels: bool | None,
    loss_mask: str | None,
    warn: Warn,
) -> None:
    """Sets `labels`. Ids equal to `pad_id` get none; if that is `None`, the padding gets none."""
    columns = padded.columns
    given = columns.get("labels")
    is_kept = bool(keep_labels) and given is not None
    loser = None if is_kept else _native.causal_labels(padded, pad_id)
    if loss_mask is not None:
        _native.hide_labels(padded, loss_mask)
        del columns[loss_mask]

    # Where transformers would refuse the batch, we do too: any result would be a guess.
    def object_to(name: str, notice: str) -> None:
        if name in padded.ragged:
            raise ValueError(notice)
        warn(name, notice)

    if given is not None and keep_labels is None and _says_more(given, columns):
        object_to(
            "labels",
            "column 'labels' differs from input_ids, which this collator copies over it. "
            "Pass keep_labels=True to train on your labels, or keep_labels=False to replace them",
        )
    for name in PROMPT_MASKS if loss_mask is None else ():
        if name in columns and not (is_kept and _is_applied(columns[name], given)):
            object_to(name, prompt_notice(name))
    if loser is not None:
        warn(
            "keep_eos",
            f"row {loser} has a real token equal to the pad token, and it gets no label. If that "
            "is the EOS token, the model won't learn to stop: pass keep_eos=True",
        )


def _says_more(given: Any, columns: dict[str, Any]) -> bool:
    """Whether the rows' labels hold anything that the ids and the new labels don't."""
    ids = columns["input_ids"]
    if getattr(given, "shape", None) != ids.shape:
        return True
    return not ((given == ids) | (given == columns["labels"])).all()


def _is_applied(mask: Any, labels: Any) -> bool:
    return np.shape(mask) == labels.shape and bool((labels[mask == 0] == -100).all())
