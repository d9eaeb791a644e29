"""Collates rows straight from Arrow's buffers, without making Python lists of them first."""

from __future__ import annotations

from typing import Any

from fastcollate.arrow.rows import ArrowRows
from fastcollate.arrow.source import ArrowSource, InPlace, arrow_source, is_arrow

__all__ = ["ArrowRows", "ArrowSource", "arrow_source", "in_place", "zero_copy"]


def zero_copy(dataset: Any) -> Any:
    """The same `datasets.Dataset`, whose batches our collators read from Arrow in place.

    Any other collator gets ordinary rows from it. Call it last: `map`, `shuffle` and `select`
    return a plain dataset again. A `DatasetDict` gives a `DatasetDict`.

    >>> from datasets import Dataset
    >>> data = zero_copy(Dataset.from_dict({"input_ids": [[7, 8], [9]]}))
    >>> collator = DataCollatorWithPadding(tokenizer, return_tensors="np")
    >>> collator(data.__getitems__([1, 0])).input_ids.tolist()
    [[9, 0], [7, 8]]
    """
    from fastcollate.arrow.dataset import convert

    return convert(dataset)


def in_place(batch: Any) -> InPlace | None:
    """What the extension needs to read a batch in place; `None` if it is not Arrow.

    >>> import pyarrow as pa
    >>> in_place(pa.table({"input_ids": [[7]]})) is None, in_place([{"input_ids": [7]}]) is None
    (False, True)
    """
    if isinstance(batch, ArrowRows):
        return batch.in_place()
    if is_arrow(batch):
        source = ArrowSource(batch)
        return source.take(range(len(source))).in_place()
    return None
