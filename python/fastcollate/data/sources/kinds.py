"""Tells what kind of data a user gave."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TypeAlias, cast

from fastcollate.base.protocols import ArrowTable, Row
from fastcollate.collators.inputs.arrow_tables import ArrowSource, is_arrow, is_dataset
from fastcollate.data.sources.indexed import Indexable, IndexedSource
from fastcollate.data.sources.source import Source
from fastcollate.data.sources.tables import FormattedSource, TableSource

Data: TypeAlias = Indexable | ArrowTable | Iterable[Row]


def _is_numbered(data: object) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def is_iterable_dataset(data: object, module: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), "IterableDataset", ()))


def is_stream(data: object) -> bool:
    # A set's order differs from one process to the next.
    if not isinstance(data, Iterable) or isinstance(data, Mapping | Set) or is_arrow(data):
        return False
    return not _is_numbered(data) or is_iterable_dataset(data, "torch.utils.data")


def source_of(data: object, fields: Sequence[str] | None) -> Source:
    """The source for a map-style dataset. `fields` names the items of rows that are tuples."""
    if own := getattr(type(data), "_as_source", None):
        return cast(Source, own(data, fields))
    if is_dataset(data):
        return FormattedSource(data)
    if is_arrow(data):
        return TableSource(ArrowSource(data))
    kind = type(data).__name__
    if isinstance(data, Mapping):
        raise ValueError(
            f"data is a {kind} with the keys {list(data)[:8]}; pass one split of a dataset, or "
            "for a dict of columns Dataset.from_dict(data) or a list of its rows"
        )
    if isinstance(data, str | bytes) or not _is_numbered(data):
        raise ValueError(
            f"data is a {kind}, which has no numbered rows; pass a datasets.Dataset, an Arrow "
            "table, or a sequence or a stream of rows"
        )
    return IndexedSource(cast(Indexable, data), fields)
