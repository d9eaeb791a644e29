"""Our collators as Ray Data's `collate_fn`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ray.data.collate_fn import ArrowBatchCollateFn

__all__ = ["ArrowCollate"]


class ArrowCollate(ArrowBatchCollateFn):  # type: ignore[misc]
    """Has Ray hand `collator` each batch as an Arrow table, which it reads in place.

    Ray chooses the batch's format by the class of its `collate_fn`. A bare collator works too,
    but gets NumPy arrays that Ray must build first::

        dataset.iter_torch_batches(batch_size=32, collate_fn=ArrowCollate(collator))
    """

    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self.collator = collator

    def __call__(self, batch: Any) -> Any:
        return self.collator(batch)
