"""Labels for next-token prediction, and the guards against training on the wrong tokens."""

from __future__ import annotations

import numpy as np

from fastcollate import _native
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Column, Columns
from fastcollate.collators.shared.reporter import (
    PROMPT_MASKS,
    REMOVE_PADDING,
    Reporter,
    prompt_notice,
)

_PROMPT_MASKS = frozenset(PROMPT_MASKS)


def label(
    placed: _native.Placed,
    pad_id: float | None,
    keep_labels: bool | None,
    loss_mask: str | None,
    reporter: Reporter,
) -> None:
    """Sets `labels`, with -100 at ids equal to `pad_id` or, if that is `None`, at the padding.

    With `keep_labels`, rows that have labels keep them instead.
    """
    columns = placed.columns
    given = columns.get("labels")
    is_kept = bool(keep_labels) and given is not None
    row_with_hidden_label, row_with_learnt_padding = (
        (None, None) if is_kept else _native.causal_labels(placed, pad_id)
    )
    if placed.shares_lines:
        _native.hide_first_labels(placed, -100)
    if loss_mask is not None:
        _native.hide_labels(placed, loss_mask)
        del columns[loss_mask]

    if given is not None or not _PROMPT_MASKS.isdisjoint(columns):
        _check_unused(placed, given, keep_labels, loss_mask, reporter)
    if row_with_learnt_padding is not None:
        reporter._warn_of_learnt_padding(row_with_learnt_padding, REMOVE_PADDING)
    if row_with_hidden_label is not None:
        reporter._warn_once(
            "keep_eos",
            f"row {row_with_hidden_label} has a real token equal to the pad token, and it gets no "
            "label. If that is the EOS token, the model won't learn to stop: pass keep_eos=True",
        )


def _check_unused(
    placed: _native.Placed,
    given: Column,
    keep_labels: bool | None,
    loss_mask: str | None,
    reporter: Reporter,
) -> None:
    """Warns or raises if the rows' labels were overwritten, or a loss mask was not applied."""
    columns, is_kept = placed.columns, bool(keep_labels) and given is not None

    # Where transformers would refuse the batch, we do too: any result would be a guess.
    def object_to(name: str, notice: str) -> None:
        if name in placed.ragged:
            raise RowError(notice.removeprefix(f"column {name!r} "), column=name)
        reporter._warn_once(name, notice)

    if given is not None and keep_labels is None and _says_more(given, columns):
        object_to(
            "labels",
            "column 'labels' differs from input_ids, which this collator copies over it. "
            "Pass keep_labels=True to train on your labels, or keep_labels=False to replace them",
        )
    for name in PROMPT_MASKS if loss_mask is None else ():
        if name in columns and not (is_kept and _is_applied(columns[name], given)):
            object_to(name, prompt_notice(name))


def label_joined(
    placed: _native.Placed, separator: int | None, loss_mask: str | None = None
) -> None:
    """Keeps the rows' labels or copies the ids; each document's first label becomes `separator`."""
    columns = placed.columns
    if loss_mask is not None and loss_mask not in columns:
        raise RowError("missing, but loss_mask needs it", 0, loss_mask)
    if (labels := columns.get("labels")) is None:
        _native.causal_labels(placed, None)
    elif labels.ndim == 1:
        # A class for each row or document.
        return
    if loss_mask is not None:
        _native.hide_labels(placed, loss_mask)
    if separator is not None:
        _native.hide_first_labels(placed, separator)


def _says_more(given: Column, columns: Columns) -> bool:
    """Whether the rows' labels hold anything that the ids and the new labels don't."""
    ids = columns["input_ids"]
    if getattr(given, "shape", None) != ids.shape:
        return True
    return not ((given == ids) | (given == columns["labels"])).all()


def _is_applied(mask: Column, labels: Column) -> bool:
    return np.shape(mask) == labels.shape and bool((labels[mask == 0] == -100).all())
