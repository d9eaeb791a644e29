"""Calls the `pad` of tokenizers and processors that customize it (LayoutLMv3, LUKE, audio)."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

import numpy as np

from fastcollate import _native
from fastcollate.base import known_columns
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Cell, Column, Columns, Framework, Rows, Tokenizer
from fastcollate.collators.shared.pad_options import ANY, LONGEST, PadOptions, Task, Width
from fastcollate.collators.shared.tokenizer_fields import BASE, PAD_METHODS, STOCK, home_of

# Each column's cells.
Lists = dict[str, list[Cell]]

# The columns that an ordinary tokenizer pads, besides the ids.
STANDARD = known_columns.names("Tokenizer")
_MARKS = ("seq_lengths", "position_ids")


def is_overridden(tokenizer: Tokenizer) -> bool:
    if STOCK.includes(tokenizer):
        return False
    if not getattr(tokenizer, "__dict__", {}).keys().isdisjoint(PAD_METHODS):
        return True
    pad, pad_one = (getattr(type(tokenizer), name, None) for name in PAD_METHODS)
    return pad is not None and any(m is not None and home_of(m) != BASE for m in (pad, pad_one))


def is_called_for(rows: Rows, options: PadOptions, task: Task) -> bool:
    """Whether a tokenizer's custom `pad` should be called for this batch.

    It is not called for packed layouts. Nor is it where an objective uses nothing but the ids,
    since transformers' collators then pad without the tokenizer.
    """
    if options.joining is not None or task.only is not None:
        return False
    first = (
        rows[0] if isinstance(rows, list | tuple) and type(rows) in (list, tuple) and rows else {}
    )
    return not task.has_objective or isinstance(first, Mapping) or not hasattr(first, "__len__")


def _call(
    tokenizer: Tokenizer,
    columns: Lists,
    options: PadOptions,
    tensors: str | None,
    **arguments: object,
) -> Columns:
    """Calls the tokenizer's `pad`, with our options put in its terms."""
    pads, fixed, buckets, multiple = options.width
    kind = type(tokenizer).__name__
    if options.ids in (options.pad_values or ()):
        raise ValueError(f"a {kind} pads {options.ids} itself; take it out of pad_values")
    if options.concatenated:
        raise ValueError(f"a {kind} pads in its own way, so concatenate is unsupported with it")
    if options.unpadding is not None:
        raise ValueError(
            f"a {kind} pads in its own way, which remove_padding=True can't follow; "
            "tokenize without padding"
        )
    if buckets is not None:
        fixed = _pad_beside(columns, {"": [0] * len(columns[options.ids])}, options, "np").width
    pad = getattr(tokenizer, "pad")  # noqa: B009
    length = fixed
    if options.cut is not None:
        if buckets is not None or "truncation" not in inspect.signature(pad).parameters:
            raise ValueError(
                f"a {kind} pads in its own way, which truncation=True can't follow; "
                "truncate when you tokenize"
            )
        length, arguments["truncation"] = options.cut.length, True
    rows = zip(*columns.values(), strict=True)
    return dict(
        pad(
            [dict(zip(columns, cells, strict=True)) for cells in rows],
            padding="max_length" if fixed is not None else pads,
            max_length=length,
            pad_to_multiple_of=multiple if multiple > 1 else None,
            return_tensors=tensors,
            **arguments,
        )
    )


def call_as_given(
    tokenizer: Tokenizer, columns: Lists, options: PadOptions, **arguments: object
) -> Columns:
    """Calls the tokenizer's `pad` with `return_tensors=None`.

    The tokenizer picks the container from row 0. If that row has lists, all rows must have them.
    """
    if _are_tokens(columns, options) and isinstance(columns[options.ids][0], list | tuple):
        columns = _as_lists(columns, options.ids)
    return _call(tokenizer, columns, options, None, **arguments)


def pad_rows(
    tokenizer: Tokenizer,
    rows: Rows,
    options: PadOptions,
    framework: Framework,
    task: Task = ANY,
    **arguments: object,
) -> _native.Placed:
    """Pads with the tokenizer's `pad`, and then pads the columns that it left unchanged."""
    columns = _native.columns(rows, options.fields, options.ids)
    is_labelled = task.labels != "any"
    labels = "label" if "label" in columns and is_labelled and not task.has_objective else "labels"
    kept = {*(options.pad_values or ()), options.loss_mask, labels if is_labelled else None}
    theirs = {
        name: cells
        for name, cells in columns.items()
        if name == options.ids or not (name in kept or isinstance(cells[0], str | None))
    }
    if are_tokens := _are_tokens(columns, options):
        # Our checks run first, since a tokenizer silently pads a mask of the wrong length.
        masks = {name: cells for name, cells in theirs.items() if name in STANDARD}
        marks = {name: columns[name] for name in _MARKS if task.has_objective and name in columns}
        checking = Task(has_objective=task.has_objective)
        checked = _pad_beside(
            columns, masks | marks, options._replace(width=LONGEST), "np", checking
        )
        if checked.has_packs:
            raise RowError(
                f"the rows are packs, which a {type(tokenizer).__name__} would pad in its own way "
                "as single documents; pass layout=fastcollate.Packed(), or unpacked rows",
                column=next(iter(marks), "attention_mask"),
            )
        theirs = _as_lists(theirs, options.ids)
        result = _call(tokenizer, theirs, options, None, **arguments)
        result = {
            name: cells
            for name, cells in result.items()
            if name in (options.ids, *STANDARD) or _sizes(cells) != _sizes(theirs.get(name, []))
        }
    else:
        theirs = {name: list(map(_without_bfloat16, cells)) for name, cells in theirs.items()}
        result = _call(tokenizer, theirs, options, "pt" if framework == "pt" else "np", **arguments)
    # For token classification, transformers 4.57 gives TensorFlow int64 in every column.
    widens_ids = task.labels == "per token" and not task.has_objective and labels in columns
    result = {name: _adopt(name, column, framework, widens_ids) for name, column in result.items()}

    ours = {
        name: cells
        for name, cells in columns.items()
        if name not in result and (are_tokens or name not in theirs)
    }
    # Even with no column left to pad, Rust still checks the rows, unless the tokenizer truncated
    # them.
    if not ours and not (are_tokens and result[options.ids].shape[1] >= (checked.width or 0)):
        return _native.Placed({name: result[name] for name in columns | result if name in result})
    if task.labels not in ("sequence", "decoded") and are_tokens:
        options = options._replace(width=Width(fixed=result[options.ids].shape[1]))
    if are_tokens and "attention_mask" in columns:
        ours["attention_mask"] = columns["attention_mask"]
    beside = _pad_beside(columns, ours, options, framework, task)
    whole = beside.columns | result
    return beside.with_columns({name: whole[name] for name in columns | result if name in whole})


def _are_tokens(columns: Lists, options: PadOptions) -> bool:
    """Whether the main input is ids, and not sound or frames."""
    if options.ids not in columns:
        raise RowError(f"missing; the rows have {list(columns)}", 0, options.ids)
    return options.ids == "input_ids"


def _without_bfloat16(cell: Cell) -> Cell:
    """Casts bfloat16 to float32, since feature extractors pad in NumPy, which has no bfloat16."""
    return cell.float() if str(getattr(cell, "dtype", None)) == "torch.bfloat16" else cell


def _as_lists(columns: Lists, main: str) -> Lists:
    """Converts cells to lists, since tokenizers pad with `+`, which on an array is addition."""

    def plain(cell: Cell) -> Cell:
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


def _sizes(cells: Sequence[Cell]) -> list[int | None]:
    is_sized = (getattr(cell, "ndim", isinstance(cell, list | tuple)) for cell in cells)
    return [len(cell) if sized else None for cell, sized in zip(cells, is_sized, strict=True)]


def _adopt(name: str, column: Column, framework: Framework, widens_ids: bool) -> Column:
    """Copies a column into one of our buffers, in the form that kernels and frameworks need."""
    if getattr(column, "dtype", None) is np.dtype(object):
        raise RowError("the tokenizer left it ragged; name it in pad_values", column=name)
    array = _native.cast(name, column, framework)
    if framework != "tf" or array.dtype.kind == "b":
        return array
    # A feature extractor was asked for NumPy's types, which are wider than TensorFlow's.
    dtype = np.float32 if array.dtype.kind == "f" else np.int64 if widens_ids else np.int32
    return _native.cast(name, array, framework, np.dtype(dtype))


def _pad_beside(
    columns: Lists,
    ours: Lists,
    options: PadOptions,
    framework: Framework,
    task: Task = ANY,
) -> _native.Placed:
    """Pads the columns in `ours` to match the rows' ids or, for audio, the clips' lengths."""
    ids = columns[options.ids]
    options = options._replace(adds_mask=False, fields=None, unpadding=None)
    if not _are_tokens(columns, options):
        return _native.place_without_ids(ours, options, framework, task, list(map(len, ids)))
    options = options._replace(pad_id=options.pad_id or 0)
    return _native.place({options.ids: ids, **ours}, options, framework, task)
