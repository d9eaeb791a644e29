"""`profile`'s advice beyond `compact`.

It covers a larger batch size, rows that were padded before collation, Liger's kernels, and the
`max_tokens` that keeps the number of steps.
"""

from __future__ import annotations

import copy
from bisect import bisect_left

import numpy as np
import psutil
import torch
from torch import Tensor
from transformers import Trainer

from fastcollate.base.protocols import Columns
from fastcollate.collators.inputs.arrow_tables import is_dataset
from fastcollate.data.sources.kinds import is_stream
from fastcollate.model.causality import shifts_labels
from fastcollate.model.compaction.compact_options import CompactOptions
from fastcollate.model.structure import RootInfo
from fastcollate.trainer import known_trainers
from fastcollate.trainer.budget import Budget
from fastcollate.trainer.profiling.data_figures import totals_of
from fastcollate.trainer.profiling.measured_step import MeasuredStep, fetch
from fastcollate.trainer.replacement import has_replacement, replacement

# A larger batch is tried with at most this many rows, which gives most of the possible saving.
_MOST_ROWS = 8
# A smaller gain is not worth another batch size.
_LEAST_GAIN = 1.15


def larger_batch(
    step: MeasuredStep, batch: Columns, seconds: float, options: CompactOptions
) -> str | None:
    """Advice to use a larger batch and less accumulation, if that gives the same gradient sooner.

    `seconds` is the best time measured for `batch`, which has the trainer's current batch size.
    """
    trainer, args = step.trainer, step.trainer.args
    size, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    factors = [one for one in range(2, _MOST_ROWS // size + 1) if steps % one == 0]
    if not factors or not _is_gradient_independent_of_batches(step, batch):
        return None
    memory = _saved_bytes(step, batch, CompactOptions(frozenset()))
    factors = [
        x for x in factors if not step.on_any_rank(x * memory > _free_bytes(args.device) / 2)
    ]
    if not factors:
        return None
    factor = factors[-1]
    larger = fetch(trainer, 1, size * factor)[0][0]
    larger_memory = _saved_bytes(step, larger, options)
    # The two batches have different rows, so their times are compared per token.
    gain = seconds / _tokens(batch) / (step.seconds(larger, options) / _tokens(larger))
    if gain < _LEAST_GAIN:
        return None
    return (
        f"per_device_train_batch_size={size * factor}, "
        f"gradient_accumulation_steps={steps // factor} and compact=True give the same gradient "
        f"{gain:.1f}× sooner than the best above. A batch then keeps {larger_memory / 1e6:,.0f} MB "
        f"for its backward pass, and now {memory / 1e6:,.0f} MB."
    )


def _is_gradient_independent_of_batches(step: MeasuredStep, batch: Columns) -> bool:
    """Whether a step's loss is a mean over all its rows or tokens, however they are batched."""
    trainer, info = step.trainer, RootInfo.of(step.model)
    has_budget = getattr(getattr(trainer, "_fastcollate", None), "budget", None)
    config = step.model.config if not info.has_unknown_head and info.models else None
    has_router = getattr(
        trainer, "aux_loss_enabled", getattr(config, "output_router_logits", False)
    )
    if has_budget or config is None or has_router or is_stream(trainer.train_dataset):
        return False
    if known_trainers.is_among({"DPOTrainer"}, trainer):
        return not {"aot", "aot_unpaired", "sft"} & set(trainer.loss_types)
    if known_trainers.is_among({"SFTTrainer", "RewardTrainer"}, trainer):
        return True
    if (
        not known_trainers.is_among(known_trainers.SUMS_OVER_ROWS, trainer)
        or trainer.label_smoother
    ):
        return False
    # Of the heads with a label for each token, only causal ones divide the loss by the number of
    # labels in the whole optimizer step.
    model = info.models[0]
    is_causal = model.has_lm_head and shifts_labels(trainer.model.get_submodule(model.name))
    return model.head == "pooled" or (is_causal and bool(trainer.model_accepts_loss_kwargs))


def _tokens(batch: Columns) -> int:
    return max(totals_of(batch).tokens, 1)


def _saved_bytes(step: MeasuredStep, batch: Columns, options: CompactOptions) -> int:
    """The bytes of activations that the forward pass saves for the backward pass."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step.run(batch, options)
    weights = {weight.untyped_storage().data_ptr() for weight in step.model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def _free_bytes(device: torch.device) -> int:
    """Free memory is known for CPUs and CUDA. On other devices, no larger batch is tried."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available) if device.type == "cpu" else 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def padded_rows(step: MeasuredStep, batches: list[Columns]) -> str | None:
    """Advice for batches that are wider than their longest rows, when `compact` can't trim them."""
    masks: list[Tensor] = [batch.get("attention_mask") for batch in batches]
    if not all(isinstance(mask, Tensor) and mask.ndim == 2 and mask[:, 0].all() for mask in masks):
        return None
    needed = sum(len(mask) * int(mask.any(0).sum()) for mask in masks)
    saving = 1 - needed / sum(mask.numel() for mask in masks)
    if saving < 1 - 1 / _LEAST_GAIN:
        return None
    reads_padding = any(model.head == "all" for model in RootInfo.of(step.model).models)
    effect = "The loss stays the same, unless it reads the outputs at padding."
    if reads_padding:
        effect = "That changes the loss a little, since its softmax runs over the padding too."
    return (
        "The rows were padded before they were collated. As the collator, "
        "fastcollate.DataCollatorWithPadding(tokenizer, remove_padding=True) would pad each batch "
        f"to its longest row, and leave out {saving:.0%} of the positions. {effect}"
    )


def liger(trainer: Trainer) -> tuple[str | None, bool]:
    """A note if `train` will swap in Liger's kernels, and whether those include its fused loss."""
    if not trainer.args.use_liger_kernel:
        return None, False
    is_fused = (trainer.args.liger_kernel_config or {}).get("fused_linear_cross_entropy", True)
    is_fused = is_fused and any(one.has_lm_head for one in RootInfo.of(trainer.model).models)
    note = "Only train() applies Liger's kernels, so before it these times are without them."
    return note, bool(is_fused)


# `equal_budget` judges a larger dataset by a sample of this many rows.
_ROWS = 4096


def equal_budget(trainer: Trainer) -> int | None:
    """The `max_tokens` that gives an epoch about as many steps as it has now.

    Returns `None` if there is none, `attach` would refuse it, or the trainer has a budget already.
    """
    data, size = trainer.train_dataset, trainer.args.per_device_train_batch_size
    has_budget = getattr(getattr(trainer, "_fastcollate", None), "budget", None)
    if has_budget or data is None or is_stream(data) or not has_replacement(trainer.data_collator):
        return None
    collator, sampled = replacement(trainer.data_collator), copy.copy(trainer)
    count = min(len(data), max(_ROWS, 16 * size * trainer.args.world_size))
    if count < len(data):
        rows = np.sort(np.random.default_rng(0).choice(len(data), count, replace=False)).tolist()
        sampled.train_dataset = data.select(rows) if is_dataset(data) else [data[n] for n in rows]

    def steps(of: Trainer, max_tokens: int) -> float:
        try:
            return len(Budget(max_tokens, None).plan(of, collator)[1])
        except ValueError:  # A row is longer, or this trainer takes no budget.
            return float("inf")

    wanted, high = -(-count // (size * trainer.args.world_size)), 64
    while steps(sampled, high) > wanted:
        high *= 4
        if high >= 2**31:
            return None
    found = bisect_left(
        range(high), True, lo=1, key=lambda budget: steps(sampled, budget) <= wanted
    )
    # The longest row may force a budget with far fewer steps, or be missing from the sample.
    is_stored = is_dataset(data) or isinstance(data, list)
    is_refused = count < len(data) and is_stored and steps(trainer, found) == float("inf")
    return None if is_refused or steps(sampled, found) < 0.9 * wanted else found
