"""Runs the probes, and gathers what they found for `check_packing` and `attach`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch.nn import Module

from fastcollate.base.known_columns import MEDIA
from fastcollate.base.protocols import CollateFn
from fastcollate.model import properties
from fastcollate.model.leaks import remedies, remedy_text
from fastcollate.model.leaks.packing_report import PackingReport
from fastcollate.model.leaks.probe import REFUSALS, Probe
from fastcollate.model.leaks.remedies import Remedy
from fastcollate.model.leaks.sample import Sample

if TYPE_CHECKING:
    from transformers import Trainer

_MADE_ANEW = {"attention_mask", "position_ids", "labels"}


def examine(
    model: Module, collator: CollateFn, samples: Sequence[Sample], trainer: Trainer | None
) -> PackingReport:
    probes = [Probe(model, sample) for sample in samples]
    first = probes[0]
    try:
        measured = [probe.measure(probe.inputs) for probe in probes]
    except REFUSALS as error:
        what_to_do = remedy_text.sentences(remedies.find(model, probes), model, collator, first)
        raise ValueError(
            f"the model can't run on a batch with {list(first.inputs)}: {error!r}. Leave out any "
            f"column that it does not take. {' '.join(what_to_do)}"
        ) from error
    influence, difference = map(max, zip(*measured, strict=True))
    leaks = influence > first.leak_tolerance
    remedy: Remedy | None = Remedy()
    if leaks or difference > first.tolerance or first.needs_first_position():
        remedy = remedies.find(model, probes)
    if remedy is not None and first.has_wrong_mask_dtype and "block_mask" not in remedy.layout:
        remedy |= Remedy({"mask_dtype": properties.mask_dtype(model)})
    sentences = remedy_text.sentences(remedy, model, collator, first)
    # Adding the boundaries makes a collator hide these labels too, so that needs no more advice.
    if (not sentences or first.has_positions(None)) and first.labels_cross() and first.is_causal():
        sentences.append("Give the first token of each document the label -100.")
    has_filler = remedy_text.fills_lines(collator) or samples[0].has_unmasked_padding
    if has_filler and properties.has_router_loss(model, trainer):
        sentences.append(remedy_text.ROUTER_COUNTS_FILLER)
    sentences += _lost_inputs(model, samples[0])
    return PackingReport(leaks, difference, tuple(sentences))


def _lost_inputs(model: Module, sample: Sample) -> list[str]:
    taken = inspect.signature(properties.unwrapped(model).forward).parameters.keys() - _MADE_ANEW
    lost = sorted((sample.given & taken) - sample.batch.keys())
    if not lost:
        return []
    remedy = f"Use DataCollatorWithFlattening(keep_columns={lost})."
    if MEDIA.intersection(lost):
        remedy = (
            "Use DataCollatorForVisionLanguage(processor, config=model.config, layout=Packed())."
        )
    return [f"The rows have {', '.join(lost)}, which the model takes and the batch lacks. {remedy}"]
