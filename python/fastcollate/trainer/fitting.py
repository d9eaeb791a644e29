"""Finds what the trainer's model needs to train on packs as it would on padded rows."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Sequence

from transformers import Trainer

from fastcollate.collation.foreign import needs_of
from fastcollate.collation.needs import Needs
from fastcollate.errors import warn
from fastcollate.leaks import advice, findings, models, remedies, sample
from fastcollate.leaks.probe import Probe
from fastcollate.leaks.remedies import Remedy
from fastcollate.leaks.sample import Sample
from fastcollate.protocols import CollateFn, Row
from fastcollate.trainer import layouts
from fastcollate.trainer.budget import Budget
from fastcollate.trainer.collating import Collating
from fastcollate.trainer.columns import keeping
from fastcollate.trainer.long_lines import warn_if_slower
from fastcollate.trainer.weights import shifts_labels

_logger = logging.getLogger("fastcollate")
_CHANGES_LEARNING = "pack would change what this model learns."


def fit(trainer: Trainer, collator: CollateFn, budget: Budget | None) -> Remedy:
    """What to change in the training collator and its batches. Raises if nothing would do."""
    model, remedy = trainer.model, Remedy()
    if getattr(layouts.options_of(collator), "block_mask", None):
        with models.autocast_of(trainer):
            remedy = Remedy({"mask_dtype": models.mask_dtype(model)})
    if advice.fills_lines(collator) and models.has_router_loss(model, trainer):
        if budget is not None:
            raise ValueError(f"{_CHANGES_LEARNING} {advice.ROUTER_COUNTS_FILLER}")
        # The rows may be packs that fill every line.
        warn(advice.ROUTER_COUNTS_FILLER)
    if budget is None:
        return remedy
    with keeping(trainer, collator):
        if budget.pack is None:
            budget.plan(trainer, collator)
            return remedy
        batches, lengths = budget.trial_batches(trainer, collator, models.window(model))
    with models.evaluating(model), models.autocast_of(trainer):
        remedy = _for_packs(trainer, collator, batches, remedy)
    options = layouts.options_of(layouts.with_options(collator, remedy.layout))
    width = getattr(options, "capacity", None) or min(budget.pack, int(lengths.sum()))
    warn_if_slower(trainer, lengths, width)
    settings = "".join(f", {name}={value}" for name, value in remedy.settings.items())
    _logger.info("attach trains on packs with %s%s", options or collator, settings)
    return remedy


def _for_packs(
    trainer: Trainer, collator: CollateFn, batches: Sequence[list[Row]], remedy: Remedy
) -> Remedy:
    model = trainer.model
    samples = _samples(trainer, collator, batches, remedy)
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if getattr(samples[0].batch.get("labels"), "shape", None) not in (None, samples[0].ids.shape):
        raise ValueError(
            "pack needs a label for each token, since a model pools a pack as one row; "
            "pass max_tokens instead, and collate with DataCollatorWithPadding"
        )
    probes = [] if is_sharded else [Probe(model, one) for one in samples]
    sees_ahead = any(not probe.is_causal() for probe in probes[:1])
    _check_labels(trainer, needs_of(collator), samples[0], sees_ahead)
    if is_sharded:
        warnings.warn(
            "a sharded model can't run before training, so it was not checked for leaks between "
            "packed documents; run check_packing on a small model of its kind",
            stacklevel=5,
        )
        return remedy | _known_without_running(trainer)
    remedy |= remedies.find(model, probes) or Remedy()
    # The search imitates the options. This checks the batches that they really give.
    samples = _samples(trainer, collator, batches, remedy)
    collator = layouts.with_options(collator, remedy.layout)
    report = findings.examine(model, collator, samples, trainer)
    if not report:
        raise ValueError(f"{_CHANGES_LEARNING} {report}")
    return remedy


def _check_labels(trainer: Trainer, needs: Needs, sample: Sample, sees_ahead: bool) -> None:
    """Whether the labels suit the model: only one that shifts them must lose a document's first."""
    shifts = shifts_labels(trainer)
    is_encoder = getattr(trainer.model, "loss_type", None) == "ForMaskedLM" or (
        sees_ahead and not shifts
    )
    if is_encoder and needs.objective != "masked" and sample.labels_copy_ids():
        raise ValueError(
            "this collator's labels are the ids, which a masked LM sees and would learn to copy; "
            "use DataCollatorForLanguageModeling(tokenizer), which masks them"
        )
    if is_encoder and needs.targets:
        raise ValueError(
            "this collator would hide each packed document's first label, which this model learns "
            "from; use DataCollatorForTokenClassification(tokenizer)"
        )
    if shifts and needs.objective != "causal" and "labels" in sample.batch:
        raise ValueError(
            "this model shifts its labels, so it would predict each packed document's first from "
            "the document before; use DataCollatorForSeq2Seq(tokenizer), which hides those"
        )


def _known_without_running(trainer: Trainer) -> Remedy:
    layout = {
        "position_ids_start": models.first_position(trainer.model),
        "return_flash_attn_kwargs": models.uses_flash(trainer.model),
    }
    trainer._set_signature_columns_if_needed()
    return Remedy(layout, {"use_cache": False} if "use_cache" in trainer._signature_columns else {})


def _samples(
    trainer: Trainer, collator: CollateFn, batches: Sequence[list[Row]], remedy: Remedy
) -> list[Sample]:
    # A copy, since a subclass may count its batches.
    collator = copy.copy(sample.keeping_order(layouts.with_options(collator, remedy.layout)))
    with keeping(trainer, collator) as hidden:
        collate = Collating(collator, hidden, remedy)
        collate = trainer._get_collator_with_removed_columns(collate)
        return [sample.of_rows(collate, rows) for rows in batches]
