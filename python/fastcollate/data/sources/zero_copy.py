"""The dataset that `zero_copy` returns."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import datasets

from fastcollate.base.protocols import Row
from fastcollate.collators.inputs.arrow_tables import ArrowSource, arrow_source, plain


class ZeroCopyDataset(datasets.Dataset):  # type: ignore[misc]
    """A dataset whose `__getitems__` returns lazy rows, which our collators read in place."""

    def __getitems__(self, keys: list[int]) -> list[Row]:
        source = self._source()
        return list(super().__getitems__(keys)) if source is None else source.take(keys)

    def _source(self) -> ArrowSource | None:
        # `set_format` and `set_transform` change a dataset in place, but renew its fingerprint.
        opened: tuple[str, ArrowSource | None] | None = vars(self).get("_opened")
        if opened is None or opened[0] != self._fingerprint:
            opened = self._opened = (self._fingerprint, arrow_source(self))
        return opened[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a call of the public function."""
        return import_module("fastcollate").zero_copy, (plain(self),)


def convert(dataset: object) -> object:
    if isinstance(dataset, datasets.DatasetDict):
        return datasets.DatasetDict({name: convert(split) for name, split in dataset.items()})
    if type(dataset) not in (datasets.Dataset, ZeroCopyDataset):
        raise ValueError(
            f"zero_copy takes a datasets.Dataset, not a {type(dataset).__name__}; "
            "other data goes to a collator as it is"
        )
    converted = plain(dataset)
    converted.__class__ = ZeroCopyDataset
    # Opened now, so that forked workers inherit it.
    converted._source()
    return converted
