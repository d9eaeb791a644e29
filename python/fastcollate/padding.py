"""Padding as functions, for users' own collators."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastcollate import _native, frameworks
from fastcollate.collation import own_pad
from fastcollate.collation.pad_options import PadOptions, PadValues, Warn, is_left, pad_options_of
from fastcollate.collation.padder import pad_rows
from fastcollate.frameworks.batch import Batch
from fastcollate.options import count


def pad(
    rows: Any,
    pad_value: float = 0,
    *,
    side: str = "right",
    multiple_of: int | None = None,
    dtype: DTypeLike | None = None,
) -> NDArray[Any]:
    """One array from rows of different lengths, padded along their first axis.

    Arrays keep their dtype, widened if it can't hold `pad_value`. An explicit `dtype` is never
    widened: a value that doesn't fit it is an error. If every row is integers of shape (1, n),
    they are taken for a tokenizer's tensors and lose that first axis.

    >>> pad([[1, 2, 3], [4]], -100, side="left").tolist()
    [[1, 2, 3], [-100, -100, 4]]
    """
    multiple = 1 if multiple_of is None else count("multiple_of", multiple_of)
    exact = None if dtype is None else np.dtype(dtype)
    return _native.pad(rows, pad_value, is_left("side", side), multiple, exact)


def pad_batch(
    tokenizer: Any,
    encoded_inputs: Any,
    padding: Any = True,
    max_length: int | None = None,
    pad_to_multiple_of: int | None = None,
    padding_side: str | None = None,
    return_attention_mask: bool | None = None,
    return_tensors: str | None = None,
    verbose: bool = True,
    *,
    truncation: bool = False,
    pad_to_buckets: Sequence[int] | None = None,
    pad_values: PadValues | None = None,
    columns: Sequence[str] | None = None,
) -> Batch:
    """`tokenizer.pad`, for a list of rows, a dict of columns or a single row.

    >>> pad_batch(tokenizer, {"input_ids": [[7, 8], [9]]})
    {'input_ids': [[7, 8], [9, 0]], 'attention_mask': [[1, 1], [1, 0]]}
    """

    def warn(_topic: str, message: str) -> None:
        if verbose:
            warnings.warn(message, stacklevel=2)

    layout = pad_options_of(
        tokenizer,
        warn,
        padding,
        max_length,
        pad_to_multiple_of,
        truncation,
        pad_to_buckets,
        pad_values,
        columns,
    )
    options: dict[str, Any] = {}
    if padding_side is not None:
        layout = layout._replace(is_left=is_left("padding_side", padding_side))
        options["padding_side"] = padding_side
    if return_attention_mask is not None:
        layout = layout._replace(adds_mask=bool(return_attention_mask))
        options["return_attention_mask"] = return_attention_mask

    rows, is_single = encoded_inputs, False
    if type(rows) is not list and isinstance(rows, Mapping) and layout.main in rows:
        ids = rows[layout.main]
        if ids is None or len(ids) == 0:
            return Batch({**rows, "attention_mask": []} if return_attention_mask else rows)
        if is_single := getattr(ids[0], "ndim", hasattr(ids[0], "__len__")) == 0:
            rows = [rows]
    if return_tensors is None:
        batch = pad_as_given(tokenizer, rows, layout, warn, **options)
    else:
        batch = _pad_for(frameworks.name_of(return_tensors), tokenizer, rows, layout, warn, options)
    return Batch({name: column[0] for name, column in batch.items()}) if is_single else batch


def _pad_for(
    framework: str,
    tokenizer: Any,
    rows: Any,
    layout: PadOptions,
    warn: Warn,
    options: dict[str, Any],
) -> Batch:
    if options and own_pad.is_overridden(tokenizer):
        padded = own_pad.pad_rows(tokenizer, rows, layout, framework, "any", **options)
    else:
        padded = pad_rows(tokenizer, rows, layout, framework, warn)
    return frameworks.deliver(padded.columns, framework)


def pad_as_given(
    tokenizer: Any, rows: Any, layout: PadOptions, warn: Warn, **options: Any
) -> Batch:
    """Pads into the kind of container that the rows' ids came in."""
    # The rows of `zero_copy` show their container only once they are made.
    rows = list(rows) if isinstance(rows, list) else rows
    given = _native.columns(rows, layout.fields, layout.main)
    if own_pad.is_overridden(tokenizer):
        return Batch(own_pad.call_as_given(tokenizer, given, layout, **options))
    first = given.get(layout.main, [None])[0]
    if not isinstance(first, list | tuple):
        package = type(first).__module__.partition(".")[0]
        framework = {"torch": "pt", "tensorflow": "tf", "jaxlib": "jax"}.get(package, "np")
        return _pad_for(framework, tokenizer, given, layout, warn, options)

    if not layout.width[0] and layout.cut is None:
        if layout.adds_mask:
            given.setdefault("attention_mask", [[1] * len(ids) for ids in given[layout.main]])
        return Batch(given)
    # Lists may stay ragged, and callers go on to pad their other columns themselves.
    names = {layout.main, *own_pad.STANDARD, *(layout.pad_values or ())}
    chosen = {name: cells for name, cells in given.items() if name in names or layout.cut}
    for name, column in pad_rows(tokenizer, chosen, layout, "np", warn).columns.items():
        given[name] = column if isinstance(column, list) else column.tolist()
    return Batch(given)
