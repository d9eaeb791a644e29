"""Collates rows straight from Arrow's buffers, without making Python lists of them first."""

from __future__ import annotations

from typing import TypeVar, cast

from fastcollate.collators.inputs.arrow_rows import ArrowRows
from fastcollate.collators.inputs.arrow_tables import ArrowSource, arrow_source, in_place

__all__ = ["ArrowRows", "ArrowSource", "arrow_source", "in_place", "zero_copy"]

DatasetT = TypeVar("DatasetT")


def zero_copy(dataset: DatasetT) -> DatasetT:
    """The same `datasets.Dataset`, whose batches our collators read from Arrow in place.

    Any other collator gets ordinary rows from it. Call it last: `map`, `shuffle` and `select`
    return a plain dataset again. A `DatasetDict` gives a `DatasetDict`.

    >>> from datasets import Dataset
    >>> data = zero_copy(Dataset.from_dict({"input_ids": [[7, 8], [9]]}))
    >>> collator = DataCollatorWithPadding(tokenizer, return_tensors="np")
    >>> collator(data.__getitems__([1, 0])).input_ids.tolist()
    [[9, 0], [7, 8]]
    """
    from fastcollate.data.sources.zero_copy import convert

    return cast(DatasetT, convert(dataset))
