"""`pack_dataset`: checks the arguments, and picks the route for each kind of dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from fastcollate.base.arguments import bounded
from fastcollate.base.errors import RowError
from fastcollate.data.packing.pack_settings import STRATEGIES, PackSettings

DatasetT = TypeVar("DatasetT")

# The arguments of `Dataset.map` that we accept. Those that only tune its speed are ignored.
_MAP_KWARGS = (
    *("batch_size", "cache_file_name", "cache_file_names", "desc", "keep_in_memory"),
    *("load_from_cache_file", "new_fingerprint", "num_proc", "writer_batch_size"),
)


def pack_dataset(
    dataset: DatasetT,
    seq_length: int,
    strategy: str = "bfd",
    map_kwargs: Mapping[str, Any] | None = None,
    *,
    position_ids: bool = False,
) -> DatasetT:
    """Joins the rows of a tokenized dataset into packs of at most `seq_length` tokens.

    Columns with one value per token are joined end to end. Any other column becomes a list with
    one entry for each row in the pack.

    Args:
        dataset: A `Dataset` or an `IterableDataset`, or a dict of either from `datasets`. The
            first is planned as a whole, the second 10,000 rows at a time.
        seq_length: The most tokens in one pack.
        strategy: `"bfd"` keeps rows whole, and cuts those above `seq_length` with a warning.
            `"bfd_split"` splits those instead. Both add `seq_lengths`, the lengths of the rows in
            each pack. `"wrapped"` joins all rows in order, and cuts every `seq_length` tokens.
        map_kwargs: `keep_in_memory`, `cache_file_name`, `cache_file_names`,
            `load_from_cache_file`, `new_fingerprint` and `desc`, as in `Dataset.map`; and
            `batch_size`, the rows that a stream plans together.
        position_ids: Adds `position_ids`, which start at 0 in each row of a pack. `Trainer` drops
            `seq_lengths`, but lets this column through to the collator.

    Returns:
        A dataset of the same kind and format, with one row for each pack.

    Raises:
        RowError: A row is null, or its per-token columns differ in length.

    Example:
        >>> from datasets import Dataset
        >>> rows = Dataset.from_dict({"input_ids": [[1, 2, 3], [4, 5], [6]], "id": ["a", "b", "c"]})
        >>> pack_dataset(rows, 4)[0]
        {'input_ids': [1, 2, 3, 6], 'id': ['a', 'c'], 'seq_lengths': [3, 1]}
    """
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}; choose one of {STRATEGIES}")
    settings = PackSettings(
        bounded("seq_length", seq_length, 1, bits=31), strategy, bool(position_ids)
    )
    options = dict(map_kwargs or {})
    if unknown := [name for name in options if name not in _MAP_KWARGS]:
        raise ValueError(
            f"map_kwargs has {unknown}, which packing can't honour; "
            f"call dataset.map with them first, and keep only {', '.join(_MAP_KWARGS)}"
        )
    return cast(DatasetT, _pack(dataset, settings, options))


def _pack(dataset: object, settings: PackSettings, options: dict[str, Any]) -> object:
    import datasets

    from fastcollate.data.packing.iterable_dataset import pack_stream
    from fastcollate.data.packing.map_dataset import pack_stored

    if isinstance(dataset, datasets.Dataset):
        return pack_stored(dataset, settings, options)
    if isinstance(dataset, datasets.IterableDataset):
        return pack_stream(dataset, settings, options.get("batch_size"))
    if not isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise ValueError(
            f"dataset is a {type(dataset).__name__}; give a datasets.Dataset, "
            "as Dataset.from_list(rows) makes, or use plan_packing. To pack any data while you "
            "train, use Loader(data, collator, pack=...)"
        )
    if shared := [name for name in ("cache_file_name", "new_fingerprint") if options.get(name)]:
        raise ValueError(f"the splits can't share a {shared[0]}; pack each split by itself")
    files = options.get("cache_file_names") or {}
    packed = type(dataset)()
    for split, rows in dataset.items():
        try:
            packed[split] = _pack(rows, settings, {**options, "cache_file_name": files.get(split)})
        except RowError as error:
            problem = f"{error._problem} (in the split {str(split)!r})"
            raise RowError(problem, error.row, error.column) from None
        except ValueError as error:
            raise ValueError(f"split {str(split)!r}, {error}") from error
    return packed
