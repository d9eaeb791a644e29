"""How much room a collator will give each row.

Collators are read by their fields, which transformers' share with ours. What that can't foresee,
as with a function that wraps a collator, `check_batch` finds in the batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcollate.collation.pad_options import Width, pad_options_of, width_of
from fastcollate.collators.default import default_data_collator
from fastcollate.loader.grouping import Numbers
from fastcollate.loader.settings import Settings
from fastcollate.loader.sources import Source
from fastcollate.options import count


def main_column(collator: Any) -> str:
    names = getattr(getattr(collator, "tokenizer", None), "model_input_names", ["input_ids"])
    return str(names[0])


def sizes_of(source: Source, collator: Any, settings: Settings) -> Numbers | None:
    """Each row's length for `pack`, its padded width for `max_tokens`, and else `None`."""
    column = main_column(collator)
    if settings.pack is not None:
        if _pads(collator):
            raise ValueError(
                f"pack joins rows, but {getattr(collator, '__name__', type(collator).__name__)} "
                "would keep them apart; use DataCollatorWithFlattening, or pass max_tokens instead"
            )
        lengths = source.lengths(column)
        _check_fit(lengths, settings.pack, column, "tokens", f"pack={settings.pack}")
        return lengths
    if settings.max_tokens is None:
        return None
    if _is_a(collator, "DataCollatorForMultipleChoice"):
        choices, longest = source.choices(column)
        widths = choices * _widths(longest, collator, column)
    else:
        widths = _widths(source.lengths(column), collator, column)
    limit = f"max_tokens={settings.max_tokens}"
    _check_fit(widths, settings.max_tokens, column, "tokens when padded", limit)
    if _is_a(collator, "DataCollatorForSeq2Seq"):
        for name in ("labels", "label"):
            if source.first(name) is not None:
                labels = _widths(source.lengths(name), collator, name)
                _check_fit(labels, settings.max_tokens, name, "tokens when padded", limit)
                widths = np.maximum(widths, labels)
    return widths


def check_batch(batch: Any, collator: Any, settings: Settings) -> None:
    if not isinstance(batch, Mapping):
        return
    column = main_column(collator)
    shape = tuple(getattr(batch.get(column), "shape", ()))
    # Further axes are the features of a frame, except for the choices.
    tokens = math.prod(shape if _is_a(collator, "DataCollatorForMultipleChoice") else shape[:2])
    if settings.max_tokens is not None and tokens > settings.max_tokens:
        raise ValueError(
            f"the collator made {column} of shape {shape}, more than "
            f"max_tokens={settings.max_tokens}; give it a pad_to_multiple_of or pad_to_buckets "
            "attribute that says how it pads, and set it before making the Loader"
        )
    is_apart = len(shape) > 1 and shape[0] > (settings.batch_size or 1)
    if settings.pack is not None and is_apart and not flattens(collator):
        raise ValueError(
            f"pack joins rows, but the collator kept them apart, in {column} of shape {shape}; "
            "use DataCollatorWithFlattening, or pass max_tokens instead"
        )


def fixed_width(collator: Any) -> int | None:
    """The width of every batch's ids, if the collator's fields settle it."""
    (pads, fixed, buckets, multiple), _ = _rule(collator)
    choices = {-(-width // multiple) * multiple for width in buckets or [fixed or 0] if width}
    return choices.pop() if pads and len(choices) == 1 else None


def _is_a(collator: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(collator).__mro__)


def flattens(collator: Any) -> bool:
    return _is_a(collator, "DataCollatorWithFlattening") or getattr(collator, "padding_free", False)


def _pads(collator: Any) -> bool:
    return not flattens(collator) and (stacks(collator) or hasattr(collator, "pad_to_multiple_of"))


def stacks(collator: Any) -> bool:
    is_default = _is_a(collator, "DefaultDataCollator") and not flattens(collator)
    return is_default or getattr(collator, "__name__", None) == default_data_collator.__name__


def _rule(collator: Any) -> tuple[Width, int | None]:
    """How the collator pads, and the length that it cuts rows to."""
    multiple = getattr(collator, "pad_to_multiple_of", None)
    buckets = getattr(collator, "pad_to_buckets", None)
    if hasattr(collator, "padding") and hasattr(collator, "tokenizer"):
        layout = pad_options_of(
            collator.tokenizer,
            lambda _topic, _message: None,
            collator.padding,
            getattr(collator, "max_length", None),
            multiple,
            getattr(collator, "truncation", False),
            buckets,
        )
        return layout.width, None if layout.cut is None else layout.cut[0]
    capacity = getattr(collator, "capacity", None) if flattens(collator) else None
    fixed = None if capacity is None else count("capacity", capacity)
    return width_of(multiple, buckets, fixed=fixed), None


def _widths(lengths: Numbers, collator: Any, column: str) -> Numbers:
    """The width of a batch whose longest row has each of these lengths."""
    (pads, fixed, buckets, multiple), cut = _rule(collator)
    if cut is not None:
        lengths = np.minimum(lengths, cut)
    if not pads:
        return lengths
    if buckets is None:
        padded: Numbers = -(-np.maximum(lengths, fixed or 0) // multiple) * multiple
        return padded
    widths = -(-np.sort(np.array(buckets, np.int64)) // multiple) * multiple
    # Span corruption shortens rows, so there a longer one may still fit.
    if not _is_a(collator, "DataCollatorForSpanCorruption"):
        largest = int(widths[-1])
        _check_fit(lengths, largest, column, "tokens", f"the largest of pad_to_buckets, {largest}")
    return widths[np.searchsorted(widths[:-1], lengths)]


def _check_fit(sizes: Numbers, most: int, column: str, unit: str, limit: str) -> None:
    if len(over := np.flatnonzero(sizes > most)):
        others = f" (and {len(over) - 1} more rows, up to {sizes.max()})" if len(over) > 1 else ""
        raise ValueError(
            f"row {over[0]}, column {column!r}: {sizes[over[0]]} {unit}{others}, more than "
            f"{limit}; raise it, or truncate the rows"
        )
