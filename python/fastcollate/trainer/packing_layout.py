"""Finds what the trainer's model needs to train on packs as it would on padded rows.

It also checks that the collator's labels suit the model, and warns if packs would be slower.
"""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch.nn import Module
from transformers import Trainer

from fastcollate.base import private_api
from fastcollate.base.errors import warn
from fastcollate.base.protocols import CollateFn, Row
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.model import properties
from fastcollate.model.causality import shifts_labels
from fastcollate.model.dry_run import without_effects
from fastcollate.model.leaks import findings, remedies, remedy_text, sample
from fastcollate.model.leaks.probe import Probe
from fastcollate.model.leaks.remedies import Remedy
from fastcollate.model.leaks.sample import Sample
from fastcollate.model.structure import RootInfo
from fastcollate.trainer import collator_copies
from fastcollate.trainer.budget import Budget
from fastcollate.trainer.collating import Collating, keeping

_logger = logging.getLogger("fastcollate")
_CHANGES_LEARNING = "pack would change what this model learns."


def find_packing_layout(trainer: Trainer, collator: CollateFn, budget: Budget | None) -> Remedy:
    """Returns the changes to the collator and its batches that keep packed documents apart.

    Raises `ValueError` if packing would still change what the model learns.
    """
    model, remedy = trainer.model, Remedy()
    if getattr(collator_copies.options_of(collator), "block_mask", None):
        with properties.autocast_of(trainer):
            remedy = Remedy({"mask_dtype": properties.mask_dtype(model)})
    if remedy_text.fills_lines(collator) and properties.has_router_loss(model, trainer):
        if budget is not None:
            raise ValueError(f"{_CHANGES_LEARNING} {remedy_text.ROUTER_COUNTS_FILLER}")
        # The rows may be packs that fill every line.
        warn(remedy_text.ROUTER_COUNTS_FILLER)
    if budget is None:
        return remedy
    with keeping(trainer, collator):
        if budget.pack is None:
            budget.plan(trainer, collator)
            return remedy
        batches, lengths = budget.trial_batches(trainer, collator, properties.window(model))
    with without_effects(model, evaluates=True), properties.autocast_of(trainer):
        remedy = _for_packs(trainer, collator, batches, remedy)
    options = collator_copies.options_of(collator_copies.with_options(collator, remedy.layout))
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
    _check_labels(trainer, spec_of(collator), samples[0], sees_ahead)
    if is_sharded:
        warnings.warn(
            "a sharded model can't run before training, so it was not checked for leaks between "
            "packed documents; run check_packing on a small model of its kind",
            stacklevel=5,
        )
        return remedy | _known_without_running(trainer)
    remedy |= remedies.find(model, probes) or Remedy()
    # The search only imitates the layout's options, so check the collator's real batches too.
    samples = _samples(trainer, collator, batches, remedy)
    collator = collator_copies.with_options(collator, remedy.layout)
    report = findings.examine(model, collator, samples, trainer)
    if not report:
        raise ValueError(f"{_CHANGES_LEARNING} {report}")
    return remedy


def _check_labels(trainer: Trainer, spec: CollatorSpec, sample: Sample, sees_ahead: bool) -> None:
    """Raises unless the labels suit the model.

    A document's first label must be hidden if the model shifts its labels, and only then.
    """
    shifts = shifts_labels(trainer.model)
    is_encoder = getattr(trainer.model, "loss_type", None) == "ForMaskedLM" or (
        sees_ahead and not shifts
    )
    if is_encoder and spec.objective != "masked" and sample.labels_copy_ids():
        raise ValueError(
            "this collator's labels are the ids, which a masked LM sees and would learn to copy; "
            "use DataCollatorForLanguageModeling(tokenizer), which masks them"
        )
    if is_encoder and spec.targets:
        raise ValueError(
            "this collator would hide each packed document's first label, which this model learns "
            "from; use DataCollatorForTokenClassification(tokenizer)"
        )
    if shifts and spec.objective != "causal" and "labels" in sample.batch:
        raise ValueError(
            "this model shifts its labels, so it would predict each packed document's first from "
            "the document before; use DataCollatorForSeq2Seq(tokenizer), which hides those"
        )


def _known_without_running(trainer: Trainer) -> Remedy:
    layout = {
        "position_ids_start": properties.first_position(trainer.model),
        "return_flash_attn_kwargs": properties.uses_flash(trainer.model),
    }
    takes_cache = "use_cache" in private_api.signature_columns(trainer)
    return Remedy(layout, {"use_cache": False} if takes_cache else {})


def _samples(
    trainer: Trainer, collator: CollateFn, batches: Sequence[list[Row]], remedy: Remedy
) -> list[Sample]:
    # A copy, since a subclass may count its batches.
    collator = copy.copy(
        sample.keeping_order(collator_copies.with_options(collator, remedy.layout))
    )
    with keeping(trainer, collator) as hidden:
        collate = Collating(collator, hidden, remedy)
        collate = private_api.COLLATOR_WITH_REMOVED_COLUMNS.of(trainer)(collate)
        return [sample.of_rows(collate, rows) for rows in batches]


# The estimate is too rough to show a slowdown of less than this factor.
_MARGIN = 1.15
# What the mask and the softmax cost for each head, query and key, in multiply-adds. They are from
# a fit to three models' times on a CPU, where dropout stops the two from being fused.
_SCORE, _UNFUSED_SCORE = 80, 250
_DROPOUTS = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop", "dropout_rate")


def warn_if_slower(trainer: Trainer, lengths: NDArray[np.int64], width: int) -> None:
    """Warns if, without flash attention, packs are likely to train slower than padded batches.

    `lengths` are the rows' lengths, and `width` is the width of a packed batch.
    """
    found = RootInfo.of(trainer.model).models
    if not found or not lengths.any() or properties.uses_flash(trainer.model):
        return
    stack = trainer.model.get_submodule(found[0].name).get_submodule(found[0].stacks[0].name)
    pair, size = _price_of_a_pair(stack), trainer.args.per_device_train_batch_size
    sample = np.random.default_rng(0).choice(lengths, (256, size))
    widths = sample.max(1).astype(float)
    # Both costs are per real token. Packs may also save calls of the model, but so would a larger
    # batch size.
    padded = (size * widths * (1 + pair * widths)).sum() / max(sample.sum(), 1)
    packed = 1 + pair * width
    if packed > _MARGIN * padded:
        warnings.warn(
            f"without flash attention, attention is computed over all {width} tokens of a pack, so "
            f"these packs will train about {packed / padded:.1f} times slower than padded batches; "
            f"pack to {lengths.max()} or a little more, or pass compact=True in "
            "place of pack",
            stacklevel=5,
        )


def _price_of_a_pair(stack: Module) -> float:
    """Attention's cost for one query and key, relative to the linear layers' cost for one token."""
    config = stack.config
    features, heads = (
        getattr(config, "hidden_size", 768),
        getattr(config, "num_attention_heads", 12),
    )
    has_dropout = any(getattr(config, name, None) for name in _DROPOUTS)
    is_unfused = private_api.attention_of(stack) == "eager" or (
        has_dropout and stack.device.type == "cpu"
    )
    return float(
        (2 * features + heads * (_UNFUSED_SCORE if is_unfused else _SCORE)) / (12 * features**2)
    )
