"""Lets a model skip padding, shared prefixes and unused logits, with the same loss and gradients.

docs/internals/compacting.md explains how, and which module does what.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from fastcollate.base.protocols import Column, Columns
from fastcollate.model.compaction.compact_options import LAYER_METHODS, Caller, CompactOptions
from fastcollate.model.compaction.compact_report import CompactReport

if TYPE_CHECKING:
    from torch.nn import Module


def compact(model: Module, batch: Mapping[str, Column]) -> Iterator[tuple[Columns, float]]:
    """Yields the batch once, with the weight 1. In the loop, the model skips needless work.

    That is the work on padding, on shared prefixes and on logits without a label.
    `model(**part).loss * weight` is the batch's loss, and has its gradient. Call the model inside
    the loop. If the batch has labels for a language modelling head, the output has no logits.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> config = BertConfig(hidden_size=12, intermediate_size=12, num_hidden_layers=1)
    >>> model = BertForMaskedLM(config).eval()
    >>> rows = [{"input_ids": [2000] * length} for length in (500, 20, 30, 25)]
    >>> batch = DataCollatorForLanguageModeling(tokenizer, seed=0)(rows)
    >>> loss = sum(model(**part).loss * weight for part, weight in compact(model, batch))
    >>> loss.allclose(model(**batch).loss)
    True

    Args:
        model: A torch model that is, or holds, a transformers model. Pass its DDP wrapper, if any.
        batch: The model's arguments, labels included, on the model's device.
    """
    import torch

    _require_module(model, "compact")
    if not isinstance(batch, Mapping) or not any(map(torch.is_tensor, batch.values())):
        raise ValueError(
            f"compact takes a batch of torch tensors by name, but this {type(batch).__name__} has "
            "none; collate the rows first, with return_tensors='pt'"
        )
    return _whole_batch(model, dict(batch))


def _whole_batch(model: Module, batch: Columns) -> Iterator[tuple[Columns, float]]:
    from fastcollate.model.compaction.block import block

    with block(model, CompactOptions(), Caller(reads_only_loss=True, labels=batch.get("labels"))):
        yield batch, 1.0


def compacting(model: Module) -> AbstractContextManager[CompactReport]:
    """Within the block, this thread's calls of the model skip padding and shared prefixes.

    The outputs have their usual shapes and, for every real token, their usual values. The hidden
    states at padding are zeros, and the logits there are what the head makes of zeros.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> import torch
    >>> sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = LlamaForCausalLM(LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    >>> ids = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])
    >>> with compacting(model) as report:
    ...     logits = model(ids).logits
    >>> logits.allclose(model(ids).logits, atol=1e-6), report.computed, report.positions
    (True, 5, 8)

    Args:
        model: A torch module that is, or holds, a model of transformers.

    Returns:
        A report that the block fills. Print it, or read `positions`, `computed`, the share
        `skipped`, and `reasons`, which says for each method why it was last left out.
    """
    _require_module(model, "compacting")
    from fastcollate.model.compaction.block import block

    return block(model, CompactOptions(LAYER_METHODS), Caller(reads_cache=True))


def _require_module(model: object, caller: str) -> None:
    import torch

    if not isinstance(model, torch.nn.Module):
        holds_one = isinstance(getattr(model, "model", None), torch.nn.Module)
        advice = "; pass its .model" if holds_one else ""
        raise ValueError(f"{caller} takes a torch model, not a {type(model).__name__}{advice}")
