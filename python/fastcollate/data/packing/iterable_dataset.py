"""Packs an `IterableDataset`, one window of rows at a time."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import datasets
import pyarrow as pa
from datasets import IterableDataset
from datasets.features.features import cast_to_python_objects

from fastcollate.base.errors import RowError
from fastcollate.base.module_names import pickled_from_package
from fastcollate.data.packing.dropped_counts import DroppedCounts
from fastcollate.data.packing.pack_settings import PackSettings
from fastcollate.data.packing.packs import Packs
from fastcollate.data.packing.unpacked_rows import UnpackedRows
from fastcollate.data.sources.stream_windows import counting_rows_from, window_size


def pack_stream(
    dataset: IterableDataset, settings: PackSettings, window: int | None
) -> IterableDataset:
    window = window_size("batch_size", window)
    if int(datasets.__version__.partition(".")[0]) < 5:
        warnings.warn(
            f"with datasets {datasets.__version__}, a packed stream that is resumed from its "
            "state_dict can end early; install datasets 5.0.1 or later",
            stacklevel=4,
        )
    packer = WindowPacker(settings)
    # Without features, `datasets` infers Arrow types row by row, and fails at an empty row or None.
    typed = dataset.features is not None
    packed = dataset.with_format("arrow" if typed else None).map(
        packer.pack_table if typed else packer.pack_lists,
        batched=True,
        batch_size=window,
        with_indices=True,
    )
    return packed.with_format(dataset._formatting and dataset._formatting.format_type)


@pickled_from_package
class WindowPacker:
    """Packs the windows of one stream. The packed dataset's pickle holds it."""

    def __init__(self, settings: PackSettings) -> None:
        self._settings = settings
        # Whether each column is per token. Its first values decide that for the whole stream.
        self._is_per_token: dict[str, bool] | None = None
        self._dropped = self._reported = DroppedCounts()

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only. A copy counts the dropped rows from 0."""
        return {"_settings": asdict(self._settings), "_is_per_token": self._is_per_token}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        settings = state["_settings"]  # In an older pickle it is an object.
        self._settings = PackSettings(**settings) if isinstance(settings, dict) else settings
        self._is_per_token = state.get("_is_per_token")
        self._dropped = self._reported = DroppedCounts()

    def pack_lists(self, window: Mapping[str, list[object]], row_numbers: list[int]) -> object:
        columns = {}
        for name, values in window.items():
            try:
                columns[name] = pa.array(cast_to_python_objects(values, only_1d_for_numpy=True))
            except (ValueError, TypeError, OverflowError) as error:
                raise RowError(
                    f"{error}, in rows {row_numbers[0]} to {row_numbers[-1]}; give its values one "
                    "Arrow type, or remove the column",
                    None,
                    name,
                ) from error
        return self.pack_table(pa.table(columns), row_numbers).to_pydict()

    def pack_table(self, window: pa.Table, row_numbers: list[int]) -> pa.Table:
        if row_numbers[0] == 0:
            self._dropped = self._reported = DroppedCounts()
        with counting_rows_from(row_numbers[0]):
            # A window often comes as one chunk for each row.
            rows = UnpackedRows(window.combine_chunks(), earlier=self._is_per_token)
            filled = [name for name in window.column_names if window[name].null_count < len(window)]
            settled = {name: name in rows.per_token for name in filled}
            self._is_per_token = settled | (self._is_per_token or {})
            packs = Packs(rows, self._settings)
            self._report(DroppedCounts.of(rows, self._settings))
            return pa.Table.from_batches(packs.batches(), packs.schema)

    def _report(self, window: DroppedCounts) -> None:
        """Warns whenever a count has doubled: a stream may have a million windows."""
        total = self._dropped = self._dropped + window
        if any(
            getattr(total, count) >= max(1, 2 * getattr(self._reported, count))
            for count in ("cut_rows", "cut_tokens", "unlabelled_rows", "empty_rows")
        ):
            self._reported = total
            total.warn(self._settings, so_far=True)
