"""Tokenizers and processors that pad in their own way (LayoutLMv3, LUKE, audio) get to do so."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.collation.pad_options import PadOptions, Task
from fastcollate.collation.traits import BASE, home_of

Columns = dict[str, list[Any]]

# All that an ordinary tokenizer pads, besides the ids.
STANDARD = ("attention_mask", "token_type_ids", "special_tokens_mask")
_LABELLED = ("tagging", "sequences", "decoding")


def is_overridden(tokenizer: Any) -> bool:
    cls, attributes = type(tokenizer), getattr(tokenizer, "__dict__", ())
    return (
        "pad" in attributes
        or "_pad" in attributes
        or _differ_from_stock(getattr(cls, "pad", None), getattr(cls, "_pad", None))
    )


@lru_cache(maxsize=64)
def _differ_from_stock(pad: Any, pad_one: Any) -> bool:
    return pad is not None and any(m is not None and home_of(m) != BASE for m in (pad, pad_one))


def is_called_for(rows: Any, task: Task) -> bool:
    """transformers' objectives pad by themselves where they use nothing but the ids."""
    if task in ("any", *_LABELLED):
        return True
    is_bare = type(rows) in (list, tuple) and len(rows) > 0 and hasattr(rows[0], "__len__")
    return task != "ids_only" and not (is_bare and not isinstance(rows[0], Mapping))


def _call(
    tokenizer: Any, columns: Columns, layout: PadOptions, tensors: Any, **options: Any
) -> dict[str, Any]:
    """Calls the tokenizer's `pad`, with our options put in its terms."""
    pads, fixed, buckets, multiple = layout.width
    kind = type(tokenizer).__name__
    if layout.main in (layout.pad_values or ()):
        raise ValueError(f"a {kind} pads {layout.main} itself; take it out of pad_values")
    if buckets is not None:
        fixed = _pad_beside(columns, {}, layout, "np").columns[layout.main].shape[1]
    length = fixed
    if layout.cut is not None:
        if buckets is not None or "truncation" not in inspect.signature(tokenizer.pad).parameters:
            raise ValueError(
                f"a {kind} pads in its own way, which truncation=True can't follow; "
                "truncate when you tokenize"
            )
        length, options["truncation"] = layout.cut[0], True
    rows = zip(*columns.values(), strict=True)
    return dict(
        tokenizer.pad(
            [dict(zip(columns, cells, strict=True)) for cells in rows],
            padding="max_length" if fixed is not None else pads,
            max_length=length,
            pad_to_multiple_of=multiple if multiple > 1 else None,
            return_tensors=tensors,
            **options,
        )
    )


def call_as_given(
    tokenizer: Any, columns: Columns, layout: PadOptions, **options: Any
) -> dict[str, Any]:
    """For `return_tensors=None`. Row 0 decides the container, and with lists all must be lists."""
    if _are_tokens(columns, layout) and isinstance(columns[layout.main][0], list | tuple):
        columns = _as_lists(columns, layout.main)
    return _call(tokenizer, columns, layout, None, **options)


def pad_rows(
    tokenizer: Any,
    rows: Any,
    layout: PadOptions,
    framework: str,
    task: Task,
    label_pad: int | None = None,
    **options: Any,
) -> _native.Padded:
    """The tokenizer pads what it knows, and our rules take the columns that it leaves alone."""
    columns = _native.columns(rows, layout.fields, layout.main)
    labels = "label" if "label" in columns and task in _LABELLED else "labels"
    kept = {*(layout.pad_values or ()), layout.loss_mask, None if task == "any" else labels}
    theirs = {
        name: cells
        for name, cells in columns.items()
        if name == layout.main or not (name in kept or isinstance(cells[0], str | None))
    }
    if are_tokens := _are_tokens(columns, layout):
        # Our checks first, since a tokenizer pads a mask of any length without a word.
        masks = {name: cells for name, cells in theirs.items() if name in STANDARD}
        _pad_beside(columns, masks, layout._replace(width=(True, None, None, 1)), "np")
        theirs = _as_lists(theirs, layout.main)
        result = _call(tokenizer, theirs, layout, None, **options)
        result = {
            name: cells
            for name, cells in result.items()
            if name in (layout.main, *STANDARD) or _sizes(cells) != _sizes(theirs.get(name, []))
        }
    else:
        result = _call(tokenizer, theirs, layout, "pt" if framework == "pt" else "np", **options)
    # transformers 4.57 gives TensorFlow int64 in every column of a tagged batch.
    is_long = task == "tagging" and labels in columns
    result = {name: _adopt(name, column, framework, is_long) for name, column in result.items()}

    ours = {
        name: cells
        for name, cells in columns.items()
        if name not in result and (are_tokens or name not in theirs)
    }
    if not ours:
        return _native.Padded({name: result[name] for name in columns | result if name in result})
    if task not in ("sequences", "decoding") and are_tokens:
        layout = layout._replace(width=(True, result[layout.main].shape[1], None, 1))
    if are_tokens and "attention_mask" in columns:
        ours["attention_mask"] = columns["attention_mask"]
    beside = _pad_beside(columns, ours, layout, framework, task, label_pad)
    whole = beside.columns | result
    return beside.with_columns({name: whole[name] for name in columns | result if name in whole})


def _are_tokens(columns: Columns, layout: PadOptions) -> bool:
    """Whether the main input is ids, and not sound or frames."""
    if layout.main not in columns:
        raise ValueError(f"row 0, column {layout.main!r}: missing; the rows have {list(columns)}")
    return layout.main == "input_ids"


def _as_lists(columns: Columns, main: str) -> Columns:
    """Tokenizers pad by adding lists, which to an array is arithmetic."""

    def plain(cell: Any) -> Any:
        if hasattr(cell, "tolist"):
            return cell.tolist()
        return list(cell) if isinstance(cell, tuple) else cell

    lists = {name: list(map(plain, cells)) for name, cells in columns.items()}
    for row, ids in enumerate(lists[main]):
        if _sizes([ids]) == [1] and (inner := _sizes(ids)) != [None]:
            for cells in lists.values():
                if _sizes([cells[row]]) == [1] and _sizes(cells[row]) == inner:
                    cells[row] = plain(cells[row][0])
    return lists


def _sizes(cells: Any) -> list[int | None]:
    is_sized = (getattr(cell, "ndim", isinstance(cell, list | tuple)) for cell in cells)
    return [len(cell) if sized else None for cell, sized in zip(cells, is_sized, strict=True)]


def _adopt(name: str, column: Any, framework: str, is_long: bool) -> Any:
    """The column in memory of our own, as kernels and frameworks need it."""
    if getattr(column, "dtype", None) is np.dtype(object):
        raise ValueError(f"column {name!r}: the tokenizer left it ragged; name it in pad_values")
    array = _native.cast(name, column, framework)
    if framework != "tf" or array.dtype.kind == "b":
        return array
    # A feature extractor was asked for NumPy's types, which are wider than TensorFlow's.
    dtype = np.float32 if array.dtype.kind == "f" else np.int64 if is_long else np.int32
    return _native.cast(name, array, framework, np.dtype(dtype))


def _pad_beside(
    columns: Columns,
    ours: Columns,
    layout: PadOptions,
    framework: str,
    task: Task = "any",
    label_pad: int | None = None,
) -> _native.Padded:
    """Pads `ours` beside the real ids, or beside blanks as long as the rows' sounds."""
    ids = columns[layout.main]
    if not _are_tokens(columns, layout):
        ids = [np.zeros(len(frames), bool) for frames in ids]
    layout = layout._replace(pad_id=0, adds_mask=False, fields=None)
    return _native.pad_columns({layout.main: ids, **ours}, layout, framework, task, label_pad)
