"""Our collators as Ray Data's `collate_fn`."""

from __future__ import annotations

from typing import Any

from ray.data.collate_fn import ArrowBatchCollateFn

from fastcollate.base.protocols import ArrowTable, CollateFn

__all__ = ["ArrowCollate"]


class ArrowCollate(ArrowBatchCollateFn):  # type: ignore[misc]
    """Has Ray hand `collator` each batch as an Arrow table, which it reads in place.

    Ray chooses the batch's format by the class of its `collate_fn`. A bare collator works too,
    but gets NumPy arrays that Ray must build first. Pass it as in
    `dataset.iter_torch_batches(collate_fn=ArrowCollate(collator))`, and Ray calls it like this:

    >>> import pyarrow as pa
    >>> collate = ArrowCollate(DataCollatorWithPadding(tokenizer, return_tensors="np"))
    >>> collate(pa.table({"input_ids": [[7, 8], [9]]})).input_ids.tolist()
    [[7, 8], [9, 0]]
    """

    def __init__(self, collator: CollateFn) -> None:
        self.collator = collator

    def __call__(self, batch: ArrowTable) -> Any:
        return self.collator(batch)
