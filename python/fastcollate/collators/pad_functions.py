"""Padding as functions, for users' own collators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fastcollate import _native, frameworks
from fastcollate.base.arguments import count
from fastcollate.base.protocols import Array, Cell, Framework, PadValues, Row, Rows, Tokenizer
from fastcollate.collators.shared import custom_pad
from fastcollate.collators.shared.pad_options import (
    ANY,
    Padding,
    PadOptions,
    is_left,
    pad_options_of,
)
from fastcollate.collators.shared.padder import place
from fastcollate.collators.shared.reporter import Reporter
from fastcollate.frameworks.batch import Batch

_FRAMEWORKS: dict[str, Framework] = {"torch": "pt", "tensorflow": "tf", "jaxlib": "jax"}


class _Silent(Reporter):
    def _warn_once(self, topic: str, message: str) -> None:
        pass

    def _report_unlabelled(self, rows: int) -> None:
        pass


def pad(
    rows: Iterable[Cell],
    pad_value: float = 0,
    *,
    side: str = "right",
    multiple_of: int | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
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
    tokenizer: Tokenizer,
    encoded_inputs: Rows | Row,
    padding: Padding = True,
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
    remove_padding: bool = False,
) -> Batch:
    """`tokenizer.pad`, for a list of rows, a dict of columns or a single row.

    >>> pad_batch(tokenizer, {"input_ids": [[7, 8], [9]]})
    {'input_ids': [[7, 8], [9, 0]], 'attention_mask': [[1, 1], [1, 0]]}
    """
    reporter = Reporter() if verbose else _Silent()
    options = pad_options_of(
        tokenizer,
        reporter._warn_once,
        padding,
        max_length,
        pad_to_multiple_of,
        truncation,
        pad_to_buckets,
        pad_values,
        columns,
        removes_padding=remove_padding,
    )
    arguments: dict[str, object] = {}
    if padding_side is not None:
        options = options._replace(is_left=is_left("padding_side", padding_side))
        arguments["padding_side"] = padding_side
    if return_attention_mask is not None:
        options = options._replace(adds_mask=bool(return_attention_mask))
        arguments["return_attention_mask"] = return_attention_mask

    rows, is_single = encoded_inputs, False
    if type(rows) is not list and isinstance(rows, Mapping) and options.ids in rows:
        ids: Cell = rows[options.ids]
        if ids is None or len(ids) == 0:
            return Batch({**rows, "attention_mask": []} if return_attention_mask else rows)
        if is_single := getattr(ids[0], "ndim", hasattr(ids[0], "__len__")) == 0:
            rows = [rows]
    if return_tensors is None:
        batch = pad_as_given(tokenizer, rows, options, reporter, **arguments)
    else:
        batch = _pad_for(
            frameworks.name_of(return_tensors), tokenizer, rows, options, reporter, arguments
        )
    return Batch({name: column[0] for name, column in batch.items()}) if is_single else batch


def _pad_for(
    framework: Framework,
    tokenizer: Tokenizer,
    rows: Rows,
    options: PadOptions,
    reporter: Reporter,
    arguments: dict[str, object],
) -> Batch:
    if arguments and custom_pad.is_overridden(tokenizer):
        placed = custom_pad.pad_rows(tokenizer, rows, options, framework, ANY, **arguments)
    else:
        placed = place(tokenizer, rows, options, framework, reporter)
    return frameworks.deliver(placed.columns, framework)


def pad_as_given(
    tokenizer: Tokenizer, rows: Rows, options: PadOptions, reporter: Reporter, **arguments: object
) -> Batch:
    """Pads, and returns lists, arrays or tensors, whichever the rows' ids came as."""
    # The rows of `zero_copy` are lazy, so their cells' type is unknown until they are read.
    rows = list(rows) if isinstance(rows, list) else rows
    given = _native.columns(rows, options.fields, options.ids)
    if custom_pad.is_overridden(tokenizer):
        return Batch(custom_pad.call_as_given(tokenizer, given, options, **arguments))
    first = given.get(options.ids, [None])[0]
    if not isinstance(first, list | tuple):
        package = type(first).__module__.partition(".")[0]
        return _pad_for(
            _FRAMEWORKS.get(package, "np"), tokenizer, given, options, reporter, arguments
        )

    changes_rows = options.cut is not None or options.unpadding is not None
    if not options.width.pads and not changes_rows:
        if options.adds_mask:
            given.setdefault("attention_mask", [[1] * len(ids) for ids in given[options.ids]])
        return Batch(given)
    # Lists may stay ragged, and callers go on to pad their other columns themselves.
    names = {options.ids, *custom_pad.STANDARD, *(options.pad_values or ())}
    chosen = {name: cells for name, cells in given.items() if name in names or changes_rows}
    for name, column in place(tokenizer, chosen, options, "np", reporter).columns.items():
        given[name] = column if isinstance(column, list) else column.tolist()
    return Batch(given)
