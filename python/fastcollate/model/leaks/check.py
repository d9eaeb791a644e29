"""The public `check_packing`, which chooses the documents to run the model on."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, cast

from fastcollate.base.protocols import CollateFn, Rows
from fastcollate.model.leaks import sample
from fastcollate.model.leaks.packing_report import PackingReport as PackingReport

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import Trainer

# A made-up document is longer than the model's attention window, if that is at most `_WIDEST`
# tokens. It exceeds the window by at most `_BEYOND`.
_WIDEST, _BEYOND = 8192, 512


def check_packing(
    model: Module | Trainer, collator: CollateFn | None = None, *, rows: Rows | None = None
) -> PackingReport:
    """Runs a few documents packed and alone, and reports whether they leak and what to change.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1))
    >>> report = check_packing(model, DataCollatorWithFlattening())
    >>> report.leaks, report.advice
    (True, ('Set model.config.use_cache = False: with a cache, the model ignores the boundaries.',))
    >>> model.config.use_cache = False
    >>> bool(check_packing(model, DataCollatorWithFlattening()))
    True

    Args:
        model: A torch model, or a built trainer. A trainer's own rows go through its removal of
            columns and its collator, and the model runs under its autocast. The model runs without
            dropout, and is left as it was.
        collator: Any collator, ours or not. Not for a trainer.
        rows: One batch of rows or packs, in place of made-up ones. Not for a trainer.
    """
    trainer = model if hasattr(model, "get_train_dataloader") else None
    if trainer is not None and (collator is not None or rows is not None):
        raise ValueError("a trainer has its own collator and rows; call check_packing(trainer)")
    if trainer is None and (collator is None or not hasattr(model, "named_modules")):
        raise ValueError("check_packing takes a torch model and a collator, or a trainer")
    from fastcollate.data.sources.previewed import previewing
    from fastcollate.model import properties
    from fastcollate.model.dry_run import without_effects
    from fastcollate.model.leaks import findings

    model = model if trainer is None else trainer.model
    with (
        without_effects(model, evaluates=True),
        properties.autocast_of(trainer) if trainer else nullcontext(),
    ):
        if collator is None:
            with previewing(trainer):
                samples = [sample.of_trainer(trainer)]
            collator = cast("Trainer", trainer).data_collator
        elif rows is None:
            samples = _made_up(model, sample.keeping_order(collator))
        else:
            samples = [sample.of_rows(sample.keeping_order(collator), rows)]
        if not samples[0].is_packed:
            raise ValueError(_why_nothing_is_packed(collator))
        return findings.examine(model, collator, samples, trainer)


def _made_up(model: Module, collator: CollateFn) -> list[sample.Sample]:
    """Makes a sample of short documents, and one with a document longer than the model's window."""
    from fastcollate.model import properties

    ids, window = properties.ordinary_ids(model), properties.window(model)
    samples = [sample.of_made_up_rows(collator, ids, [[7, 5], [4, 8]])]
    if window is not None and window <= _WIDEST:
        capacity = getattr(getattr(collator, "layout", None) or collator, "capacity", None)
        limits = (window + min(window, _BEYOND) + 2, properties.most_positions(model), capacity)
        length = min(filter(None, limits)) - 2
        # A collator that refuses so long a document won't give the model one in training either.
        with suppress(ValueError):
            if length > window:
                samples.append(sample.of_made_up_rows(collator, ids, [[length, 2]]))
    return samples


def _why_nothing_is_packed(collator: CollateFn) -> str:
    problem = "no two documents share a line of the batch, so there is nothing to check"
    if getattr(collator, "layout", True) is None:
        return f"{problem}. To join them, give the collator layout=fastcollate.Packed()"
    return (
        f"{problem}. If the rows are packs, they have lost their boundaries and do leak: pack them "
        "with pack_dataset(..., position_ids=True)"
    )
