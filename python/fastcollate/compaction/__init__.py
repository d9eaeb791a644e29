"""Has a model compute a batch without its waste, with the same outputs and gradients.

docs/internals/compacting.md explains how, and which module does what.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from fastcollate.protocols import Column, Columns

if TYPE_CHECKING:
    from torch.nn import Module


def compact(model: Module, batch: Mapping[str, Column]) -> Iterator[tuple[Columns, float]]:
    """Yields the batch once, with the weight 1. Meanwhile the model skips the batch's waste.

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
        model: A torch model that is, or holds, one of transformers. Pass its DDP wrapper, if any.
        batch: The model's arguments, labels included, on the model's device.
    """
    import torch

    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"compact takes a torch model, not a {type(model).__name__}")
    if not isinstance(batch, Mapping) or not any(map(torch.is_tensor, batch.values())):
        raise ValueError(
            f"compact takes a batch of torch tensors by name, but this {type(batch).__name__} has "
            "none; collate the rows first, with return_tensors='pt'"
        )
    return _whole_batch(model, dict(batch))


def _whole_batch(model: Module, batch: Columns) -> Iterator[tuple[Columns, float]]:
    from fastcollate.compaction.own_loop import compacting_in_loop

    with compacting_in_loop(model, batch.get("labels")):
        yield batch, 1.0
