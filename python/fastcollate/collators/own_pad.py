"""Tokenizers and processors that pad in their own way (LayoutLMv3, LUKE, audio) get to do so."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.collators.layout import Layout, Task


def is_overridden(tokenizer: Any) -> bool:
    cls, attributes = type(tokenizer), getattr(tokenizer, "__dict__", ())
    return (
        "pad" in attributes
        or "_pad" in attributes
        or _differ_from_stock(getattr(cls, "pad", None), getattr(cls, "_pad", None))
    )


@lru_cache(maxsize=64)
def _differ_from_stock(pad: Any, pad_one: Any) -> bool:
    def is_stock(method: Any) -> bool:
        # A wrapper copies the name of what it wraps, but not its globals.
        module = getattr(method, "__globals__", {}).get("__name__")
        return method is None or module == "transformers.tokenization_utils_base"

    return pad is not None and not (is_stock(pad) and is_stock(pad_one))


def call(
    tokenizer: Any, columns: dict[str, list[Any]], layout: Layout, tensors: Any, **options: Any
) -> dict[str, Any]:
    """Calls the tokenizer's `pad`, with our options put in its terms."""
    pads, fixed, buckets, multiple = layout.width
    if layout.cut is not None:
        raise ValueError(
            f"a {type(tokenizer).__name__} pads in its own way, which truncation=True can't "
            "follow; truncate when you tokenize"
        )
    if buckets is not None:
        fixed = _pad_beside(columns, {}, layout, "np", "any", None)[layout.main].shape[1]
    return dict(
        tokenizer.pad(
            [
                dict(zip(columns, cells, strict=True))
                for cells in zip(*columns.values(), strict=True)
            ],
            padding="max_length" if fixed is not None else pads,
            max_length=fixed,
            pad_to_multiple_of=multiple if multiple > 1 else None,
            return_tensors=tensors,
            **options,
        )
    )


def pad_rows(
    tokenizer: Any,
    rows: Any,
    layout: Layout,
    framework: str,
    task: Task,
    label_pad: int | None = None,
    **options: Any,
) -> _native.Padded:
    """The tokenizer pads what it would get in transformers, and we pad what it would refuse."""
    columns = _native.columns(rows, layout.fields, layout.main)
    labels = "label" if "label" in columns else "labels"
    ours = {
        name: cells
        for name, cells in columns.items()
        if name != layout.main
        and (
            isinstance(cells[0], str | None)
            or name in (*(layout.pad_values or ()), layout.loss_mask)
            or (name == labels and task in ("tagging", "sequences", "decoding"))
        )
    }
    theirs = {name: cells for name, cells in columns.items() if name not in ours}
    result = call(tokenizer, theirs, layout, "pt" if framework == "pt" else "np", **options)
    is_long = task == "tagging" and labels in ours
    result = {name: _adopt(name, column, framework, is_long) for name, column in result.items()}
    if ours:
        if task not in ("sequences", "decoding"):
            layout = layout._replace(width=(True, result[layout.main].shape[1], None, 1))
        beside = _pad_beside(columns, ours, layout, framework, task, label_pad)
        result |= {name: beside[name] for name in ours}
    return _native.Padded({name: result[name] for name in {**columns, **result} if name in result})


def _adopt(name: str, column: Any, framework: str, is_long: bool) -> Any:
    """The column in memory of our own, as kernels and frameworks need it."""
    if not hasattr(column, "shape"):
        return column
    if column.dtype == object:
        raise ValueError(f"column {name!r}: the tokenizer left it ragged; name it in pad_values")
    # The tokenizer was asked for NumPy's types, and would have given TensorFlow narrower ones.
    narrower = {"float64": np.float32, "int64": np.int64 if is_long else np.int32}
    dtype = narrower.get(str(column.dtype)) if framework == "tf" else None
    return _native.cast(name, column, framework, dtype and np.dtype(dtype))


def _pad_beside(
    columns: dict[str, list[Any]],
    ours: dict[str, list[Any]],
    layout: Layout,
    framework: str,
    task: Task,
    label_pad: int | None,
) -> dict[str, Any]:
    """Pads `ours` beside blank ids of the real ones' lengths."""
    if layout.main not in columns:
        raise ValueError(f"row 0, column {layout.main!r}: missing; the rows have {list(columns)}")
    given = {layout.main: [np.zeros(len(ids), bool) for ids in columns[layout.main]], **ours}
    if "attention_mask" in columns:
        given["attention_mask"] = columns["attention_mask"]
    layout = layout._replace(pad_id=0, adds_mask=False, fields=None)
    return _native.pad_columns(given, layout, framework, task, label_pad).columns
