"""Has a model compute a batch without its waste, and checks that the gradient stays the same.

A *stack* is the transformer inside a model, without its head. Hooks hand a stack its rows in
compact parts, and put the outputs back into the batch's shape. So the head, the loss and the
metrics see the batch that they would have seen.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from fastcollate.protocols import Column, Columns

if TYPE_CHECKING:
    from torch.nn import Module


def compact(model: Module, batch: Mapping[str, Column]) -> Iterator[tuple[Columns, float]]:
    """The batch as parts that are quicker to train on, each with the weight of its loss.

    The sum of `model(**part).loss * weight` is the batch's loss, and has its gradient. The first
    calls for a model check that on a few rows, and what fails is not used. Call the model inside
    the loop, and read only its loss: while a part is out, hooks on the model skip its waste.

    >>> from transformers import BertConfig, BertForMaskedLM
    >>> config = BertConfig(hidden_size=12, intermediate_size=12, num_hidden_layers=1)
    >>> model = BertForMaskedLM(config).eval()
    >>> rows = [{"input_ids": [2000] * length} for length in (500, 20, 30, 25)]
    >>> batch = DataCollatorForLanguageModeling(tokenizer, seed=0)(rows)
    >>> loss = sum(model(**part).loss * weight for part, weight in compact(model, batch))
    >>> loss.allclose(model(**batch).loss)
    True

    Args:
        model: A torch model that is, or holds, one of transformers. It may be wrapped in DDP, and
            then reduces once, for the last part.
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
    from fastcollate.compaction.loop import parts_of

    return parts_of(model, dict(batch))
