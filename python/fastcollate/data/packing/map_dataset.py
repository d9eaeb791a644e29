"""Packs a `Dataset`: in memory if it is in memory, or else into a cache file beside its files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, LargeList, List
from datasets.fingerprint import Hasher

from fastcollate.data.packing import cache_file
from fastcollate.data.packing.dropped_counts import DroppedCounts
from fastcollate.data.packing.pack_settings import PackSettings
from fastcollate.data.packing.packs import Packs
from fastcollate.data.packing.unpacked_rows import UnpackedRows

# Increase this whenever the same rows would give different packs, so that old cache files go
# unused.
_CACHE_VERSION = 1


def pack_stored(dataset: Dataset, settings: PackSettings, options: Mapping[str, Any]) -> Dataset:
    key = Hasher.hash(("pack_dataset", _CACHE_VERSION, dataset._fingerprint, astuple(settings)))
    fingerprint = options.get("new_fingerprint") or key
    path = _cache_path(dataset, fingerprint, options)

    indices = dataset._indices
    order = None if indices is None else indices.column(0).to_numpy().astype(np.int64)
    rows = UnpackedRows(dataset.data.table, order)
    packs = Packs(rows, settings)
    DroppedCounts.of(rows, settings).warn(settings)

    info = dataset.info.copy()
    info.features = _packed_features(dataset.features, rows.per_token, packs.schema)
    batches = _with_progress(packs, options.get("desc") or "Packing", to_file=path is not None)
    if path is None:
        table = pa.Table.from_batches(batches, packs.schema)
    else:
        reuse = options.get("load_from_cache_file")
        reuse = datasets.is_caching_enabled() if reuse is None else reuse
        table = cache_file.read(path, key, len(packs)) if reuse else None
        if table is None:
            schema = packs.schema.with_metadata(info.features.arrow_schema.metadata)
            table = cache_file.write(path, key, schema, batches)

    packed = Dataset(table, info=info, split=dataset.split, fingerprint=fingerprint)
    _copy_format(dataset, packed, settings.added_columns)
    packed._fingerprint = fingerprint
    return packed


def _packed_features(features: Features, per_token: list[str], schema: pa.Schema) -> Features:
    """The packed dataset's features. They keep what Arrow's types lack, such as class names."""
    packed = Features.from_arrow_schema(schema)
    for name, feature in features.items():
        if name not in per_token:
            packed[name] = List(feature)
        elif isinstance(feature, List | LargeList):
            packed[name] = type(feature)(feature.feature)
    return packed


def _copy_format(dataset: Dataset, packed: Dataset, added_columns: list[str]) -> None:
    kept = dataset.format
    is_subset = kept["columns"] != dataset.column_names
    packed.set_format(**kept | {"columns": kept["columns"] + added_columns if is_subset else None})


def _with_progress(packs: Packs, description: str, *, to_file: bool) -> Iterator[pa.RecordBatch]:
    with datasets.utils.tqdm(total=len(packs), unit=" packs", desc=description) as bar:
        for batch in packs.batches(to_file=to_file):
            bar.update(len(batch))
            yield batch
            del batch


def _cache_path(dataset: Dataset, fingerprint: str, options: Mapping[str, Any]) -> Path | None:
    name = options.get("cache_file_name")
    if options.get("keep_in_memory"):
        if name:
            raise ValueError("map_kwargs has both keep_in_memory and cache_file_name; choose one")
        return None
    if name:
        if Path(name).resolve() in {Path(f["filename"]).resolve() for f in dataset.cache_files}:
            raise ValueError(
                f"cache_file_name is {str(name)!r}, which holds the rows to pack; give another name"
            )
        return Path(name)
    return Path(dataset._get_cache_file_path(fingerprint)) if dataset.cache_files else None
