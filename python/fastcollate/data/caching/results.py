"""Stores each kind of thing that `build` may return, and opens it as the same kind."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fastcollate.collators.inputs.arrow_tables import fetches_in_its_own_way, is_dataset
from fastcollate.data.caching import cache_format
from fastcollate.data.caching.cached_rows import CachedRows
from fastcollate.data.caching.tabulating import BYTES_AT_ONCE, tabulate
from fastcollate.data.sources.stream_windows import WINDOW_ROWS

if TYPE_CHECKING:
    from datasets import Dataset


def store(path: Path, result: Any) -> None:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(result, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise ValueError(
            f"build() returned the splits {list(result)}; cache each by itself, with its name in "
            "the key"
        )
    if is_dataset(result):
        header = {"kind": "dataset", "format": _format_of(result)}
        tables = result.with_format("arrow").iter(WINDOW_ROWS)
        parts = chain.from_iterable(map(_joined, tables))
        cache_format.write(path, header, result.data.schema, parts, len(result))
    elif isinstance(result, CachedRows):
        store(path, iter(result))
    elif hasattr(result, "__arrow_c_stream__"):
        reader = pa.RecordBatchReader.from_stream(result)
        cache_format.write(
            path, {"kind": "table"}, reader.schema, reader, length_hint(result) or None
        )
    elif isinstance(result, str | bytes) or not (
        isinstance(result, Iterable) or hasattr(result, "__getitem__")
    ):
        raise ValueError(
            f"build() returned a {type(result).__name__}; return rows, feature objects, a dict of "
            "columns, an Arrow table or a datasets.Dataset"
        )
    else:
        # A torch dataset need not raise IndexError at its end, so iterating over it may never stop.
        rows = (
            result if isinstance(result, Iterable) else map(result.__getitem__, range(len(result)))
        )
        # Beside the cache, since the system's temporary folder may be small, or in memory.
        with tempfile.TemporaryFile(dir=path.parent) as scratch:
            form, schema, tables, count = tabulate(rows, scratch)
            cache_format.write(path, {"kind": "rows", "form": form}, schema, tables, count)


def _joined(table: pa.Table) -> Iterator[pa.Table]:
    """Yields the table in parts of one chunk each, since a shuffled dataset has a chunk per row.

    Combining chunks copies them, so the parts are limited in size.
    """
    if len(table) <= 1:
        yield table
    elif table.nbytes <= BYTES_AT_ONCE:
        yield table.combine_chunks()
    else:
        yield from _joined(table.slice(0, len(table) // 2))
        yield from _joined(table.slice(len(table) // 2))


def _format_of(dataset: Dataset) -> dict[str, Any]:
    if fetches_in_its_own_way(dataset):
        raise ValueError(
            f"build() returned a {type(dataset).__name__}, whose way of fetching rows is code and "
            "can't be stored; return its rows, or a plain datasets.Dataset"
        )
    settings: dict[str, Any] = dict(dataset.format)
    if settings["type"] == "custom":
        raise ValueError(
            "build() returned a dataset with a transform, which is code and can't be stored; "
            "apply it with map(), or set it on what cached() returns"
        )
    try:
        json.dumps(settings)
    except TypeError as error:
        raise ValueError(
            f"the dataset's format options {settings['format_kwargs']} can't be stored; set the "
            "format on what cached() returns"
        ) from error
    if settings["columns"] == dataset.column_names:
        settings["columns"] = None
    return settings


def load(path: Path) -> Any:
    header, table = cache_format.read(path)
    if header["kind"] == "rows":
        return CachedRows(path)
    if header["kind"] == "table":
        return table
    from datasets import Dataset

    dataset, settings = Dataset.from_file(str(path)), header["format"]
    options = settings.pop("format_kwargs")
    dataset.set_format(**settings, **options)
    return dataset
