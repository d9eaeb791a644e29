"""`compact` in a training loop that a user wrote."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fastcollate.compaction.anatomy import Anatomy
from fastcollate.compaction.hooks import compacting
from fastcollate.compaction.parts import describe, plan_for
from fastcollate.compaction.proof import Proof
from fastcollate.compaction.rehearsal import has_reentrant_checkpoints
from fastcollate.compaction.sparse import IGNORED, labelled_outputs
from fastcollate.compaction.ways import LAYOUTS, WAYS, Choice, Unsuited, Usage
from fastcollate.protocols import Columns

_proofs: WeakKeyDictionary[Module, dict[Hashable, Proof]] = WeakKeyDictionary()
_ENCODER = {"input_ids", "attention_mask", "token_type_ids"}
_DECODER = {"labels", "decoder_input_ids", "decoder_attention_mask"}


def parts_of(wrapped: Module, batch: Columns) -> Iterator[tuple[Columns, float]]:
    is_ddp = isinstance(wrapped, DistributedDataParallel)
    model = wrapped.module if is_ddp else wrapped
    proof = _proof_for(model, batch, is_ddp)
    anatomy = proof.anatomies[0]

    def run(rows: Columns, choice: Choice, usage: Usage) -> list[Tensor]:
        parts = _compacted(model, anatomy, rows, choice, usage, None)
        return [sum(model(**part).loss * weight for part, weight in parts)]

    if proof.is_due():
        proof.check([model], batch, run)
    usage = Usage()
    yield from _compacted(model, anatomy, batch, proof.choice, usage, wrapped if is_ddp else None)
    proof.log(usage, "In this loop")
    usage.check_gradients()


def _proof_for(model: Module, batch: Columns, is_ddp: bool) -> Proof:
    """A proof holds only while the model and the batches stay of one kind."""
    weight, has_gradient = next(model.parameters()), torch.is_grad_enabled()
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    is_one_part = is_ddp and has_reentrant_checkpoints(model)
    known = _proofs.setdefault(model, {})
    anatomy = next(iter(known.values())).anatomies[0] if known else Anatomy.of(model)
    # A user's model may gather from all ranks, so they check together, whatever columns each has.
    is_shared = anatomy.is_sharded or (is_ddp and not _is_stock(model))
    key: tuple[Hashable, ...] = (
        weight.device,
        weight.dtype,
        attention,
        model.training,
        has_gradient,
        is_one_part,
    )
    key += (is_shared,) if is_shared else (is_shared, *batch)
    if key not in known:
        is_parallel = isinstance(model, torch.nn.DataParallel)
        known[key] = Proof(
            [model],
            Choice(is_one_part=is_one_part),
            dict.fromkeys(WAYS if is_parallel else (), "DataParallel's threads share its hooks"),
            has_gradient=has_gradient,
            is_shared=is_shared,
        )
    return known[key]


def _compacted(
    model: Module,
    anatomy: Anatomy,
    batch: Columns,
    choice: Choice,
    usage: Usage,
    ddp: DistributedDataParallel | None,
) -> Iterator[tuple[Columns, float]]:
    parts = [(batch, 1.0)]
    if "split" in choice.ways and not anatomy.is_sharded and _is_a_mean(model, batch):
        with suppress(Unsuited):
            parts = _split(model, anatomy, batch, choice, usage) or parts
        choice = replace(choice, ways=choice.ways - set(LAYOUTS if usage.done else ["split"]))
    for number, (part, weight) in enumerate(parts, 1):
        with (
            ddp.no_sync() if ddp is not None and number < len(parts) else nullcontext(),
            compacting([(model, anatomy)], choice, None, usage),
        ):
            yield part, weight


def _own_model(model: Module) -> Module:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _is_stock(model: Module) -> bool:
    model = _own_model(model)
    is_theirs = type(model).forward.__module__.startswith("transformers.")
    return is_theirs and "_loss_function" not in vars(model)


def _is_a_mean(model: Module, batch: Columns) -> bool:
    """Whether the loss is known to be the mean over the labels, so that parts can stand alone.

    A check on a few rows could miss that a user's loss is not, as with a weight for each class.
    """
    return (
        _is_stock(model)
        and not getattr(model.config, "output_router_logits", False)
        and {"input_ids", "attention_mask", "labels"} <= batch.keys() <= _ENCODER | _DECODER
        and all(map(torch.is_tensor, batch.values()))
        and batch["input_ids"].ndim == batch["attention_mask"].ndim == 2
    )


def _split(
    model: Module, anatomy: Anatomy, batch: Columns, choice: Choice, usage: Usage
) -> list[tuple[Columns, float]]:
    """Smaller batches, if splitting is the best way."""
    labels, mask = batch["labels"], batch["attention_mask"]
    pools = "SequenceClassification" in type(_own_model(model)).__name__
    labelled = None if pools else labelled_outputs(labels, anatomy)
    is_per_token = labelled is not None and not anatomy.is_encoder_decoder
    if not ((mask == 0) | (mask == 1)).all() or (is_per_token and labels.shape != mask.shape):
        return []
    inputs = {name: batch[name] for name in _ENCODER & batch.keys()}
    plan = plan_for(anatomy.stacks[0], choice, inputs, mask, labelled if is_per_token else None)
    if plan is None or plan.way != "split":
        return []
    counted = labelled
    if counted is None:
        counted = torch.ones_like(labels) if labels.is_floating_point() else labels != IGNORED
    counts = counted.reshape(len(labels), -1).count_nonzero(1).cpu().numpy()
    parts = []
    for part in plan.parts:
        rows, start = part.sources[:, 0] // mask.shape[1], part.sources[0, 0] % mask.shape[1]
        # The mean over no labels is NaN, and such a part adds nothing to the gradient.
        if not counts[rows].any():
            continue
        taken = {name: column[rows] for name, column in batch.items()}
        end = start + part.sources.shape[1]
        kept = dict.fromkeys([*inputs, *["labels"] * is_per_token], slice(start, end))
        if anatomy.is_encoder_decoder and labelled is not None:
            last = int(labelled[rows].any(0).nonzero()[-1])
            kept |= dict.fromkeys(_DECODER & batch.keys(), slice(last + 1))
        taken |= {name: taken[name][:, columns].contiguous() for name, columns in kept.items()}
        parts.append((taken, float(counts[rows].sum() / counts.sum())))
    if parts:
        usage.done["split"] = describe(plan)
    return parts
