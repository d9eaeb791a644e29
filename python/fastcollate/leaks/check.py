"""`check_packing` and its report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastcollate.leaks import sample


@dataclass(frozen=True)
class PackingReport:
    """What `check_packing` found. It is true if all is well, and prints as a few lines of advice.

    >>> report = PackingReport(leaks=False, difference=0.0, advice=())
    >>> assert report, report
    >>> print(report)
    The documents stay apart: packed and alone, their outputs differ by 0.

    Attributes:
        leaks: Whether changing one document's tokens changed another's output.
        difference: The largest distance between a document's outputs packed and alone, relative to
            the size of the output. Wrong positions raise it too, without any leak.
        advice: What to change. Empty if nothing is wrong.
    """

    leaks: bool
    difference: float
    advice: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.advice

    def __str__(self) -> str:
        verdict = "see each other" if self.leaks else "stay apart"
        if self.advice and not self.leaks:
            verdict += ", but packing changes what is learnt"
        numbers = f"packed and alone, their outputs differ by {self.difference:.2g}"
        return "\n- ".join([f"The documents {verdict}: {numbers}.", *self.advice])


def check_packing(
    model: Any, collator: Callable[[Any], Any] | None = None, *, rows: Any = None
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
            columns and its collator. The model runs without dropout, and is left as it was.
        collator: Any collator, ours or not. Not for a trainer.
        rows: One batch of rows or packs, in place of made-up ones. Not for a trainer.
    """
    trainer = model if hasattr(model, "get_train_dataloader") else None
    if trainer is not None and (collator is not None or rows is not None):
        raise ValueError("a trainer has its own collator and rows; call check_packing(trainer)")
    if trainer is None and (collator is None or not hasattr(model, "named_modules")):
        raise ValueError("check_packing takes a torch model and a collator, or a trainer")
    from fastcollate.leaks import probe, remedies

    model = model if trainer is None else trainer.model
    with probe.evaluating(model):
        if collator is None:
            found = sample.of_trainer(trainer)
        elif rows is None:
            found = sample.of_made_up_rows(collator, probe.ordinary_ids(model))
        else:
            found = sample.of_rows(collator, rows)
        if not found.is_packed:
            raise ValueError(
                "no two documents share a line of the batch, so there is nothing to check. If the "
                "rows are packs, they have lost their boundaries and do leak: pack them with "
                "pack_dataset(..., position_ids=True)"
            )
        runs = probe.Probe(model, found)
        influence, difference = runs.measure(runs.inputs)
        leaks = influence > runs.leak_tolerance
        advice = []
        if leaks or difference > runs.tolerance:
            advice = remedies.find(runs, probe.first_position(model), found.lost_lengths)
        # A collator that is given the boundaries hides these labels too.
        if (not advice or runs.has_positions(None)) and runs.labels_cross() and runs.is_causal():
            advice.append("Give the first token of each document the label -100.")
    return PackingReport(leaks, difference, tuple(advice))
