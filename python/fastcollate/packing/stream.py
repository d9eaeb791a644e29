"""Packs an `IterableDataset`, one window of rows at a time."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import datasets
import pyarrow as pa
from datasets import IterableDataset
from datasets.features.features import cast_to_python_objects

from fastcollate.errors import RowError
from fastcollate.packing.losses import Losses
from fastcollate.packing.packs import Packs
from fastcollate.packing.rows import Rows
from fastcollate.packing.settings import Settings
from fastcollate.sources.windows import counting_rows_from, window_size


def pack_stream(
    dataset: IterableDataset, settings: Settings, window: int | None
) -> IterableDataset:
    window = window_size("batch_size", window)
    if int(datasets.__version__.partition(".")[0]) < 5:
        warnings.warn(
            f"with datasets {datasets.__version__}, a packed stream that is resumed from its "
            "state_dict can end early; install datasets 5.0.1 or later",
            stacklevel=4,
        )
    packer = _WindowPacker(settings)
    # Without features, `datasets` infers Arrow types row by row, and fails at an empty row or None.
    typed = dataset.features is not None
    packed = dataset.with_format("arrow" if typed else None).map(
        packer.pack_table if typed else packer.pack_lists,
        batched=True,
        batch_size=window,
        with_indices=True,
    )
    return packed.with_format(dataset._formatting and dataset._formatting.format_type)


class _WindowPacker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Settled by a column's first values, so that it has one shape all along the stream.
        self._is_per_token: dict[str, bool] | None = None
        self._losses = self._reported = Losses()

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
            self._losses = self._reported = Losses()
        with counting_rows_from(row_numbers[0]):
            # A window often comes as one chunk for each row.
            rows = Rows(window.combine_chunks(), earlier=self._is_per_token)
            filled = [name for name in window.column_names if window[name].null_count < len(window)]
            settled = {name: name in rows.per_token for name in filled}
            self._is_per_token = settled | (self._is_per_token or {})
            packs = Packs(rows, self._settings)
            self._report(Losses.of(rows, self._settings))
            return pa.Table.from_batches(packs.batches(), packs.schema)

    def _report(self, window: Losses) -> None:
        """Warns whenever a count has doubled: a stream may have a million windows."""
        total = self._losses = self._losses + window
        if any(
            getattr(total, count) >= max(1, 2 * getattr(self._reported, count))
            for count in ("cut_rows", "cut_tokens", "unlabelled_rows", "empty_rows")
        ):
            self._reported = total
            total.warn(self._settings, so_far=True)
