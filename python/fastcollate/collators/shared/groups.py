"""Rows of several sequences, as in `anchor_input_ids` or `{"query": {"input_ids": ...}}`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache

from fastcollate import _native, frameworks
from fastcollate.base import known_columns
from fastcollate.base.errors import RowError, relocate
from fastcollate.base.protocols import Cell, Column, Columns, Framework, Rows, Tokenizer
from fastcollate.collators.shared import custom_pad
from fastcollate.collators.shared.pad_options import ANY, PadOptions
from fastcollate.collators.shared.padder import place, report
from fastcollate.collators.shared.parts import Parts, depth
from fastcollate.collators.shared.reporter import Reporter
from fastcollate.frameworks.batch import Batch

# Columns that belong to the unprefixed `input_ids`, even if their name looks like a group's, as
# `completion_mask` does beside `completion_input_ids`.
_PER_TOKEN = frozenset(known_columns.names("Tokenizer", "LossMask", "PerToken", "Labels"))
_UNGROUPED = _PER_TOKEN | {"input_ids"}


def pad_sequences(
    tokenizer: Tokenizer, rows: Rows, options: PadOptions, framework: Framework, reporter: Reporter
) -> Columns:
    """Pads rows of one sequence or of several.

    Nearly all rows have one sequence. So they are padded as such first, and the result shows
    whether that was right. Checking the rows beforehand would read every batch twice.
    """
    if type(rows) is not list and isinstance(rows, Iterator):
        rows = list(rows)
    try:
        if custom_pad.is_overridden(tokenizer):
            placed = custom_pad.pad_rows(tokenizer, rows, options, framework)
        else:
            placed = _native.place(rows, options, framework, ANY)
    except ValueError as error:
        if not _is_due_to_groups(error, rows, options):
            raise
    else:
        columns = placed.columns
        if _UNGROUPED.issuperset(columns) or not _shows_groups(columns, options):
            if placed.notes is not None:
                report(placed, tokenizer, options, reporter)
            return columns
    return pad_groups(tokenizer, rows, options, framework, reporter)


def has_groups(rows: Rows, options: PadOptions) -> bool:
    return _shows_groups(Parts(rows, options).columns, options)


def _is_due_to_groups(error: ValueError, rows: Rows, options: PadOptions) -> bool:
    try:
        return has_groups(rows, options)
    except ValueError as unreadable:
        # Rows of groups need no unprefixed ids, so an error about those would hide the real one.
        if isinstance(error, RowError) and error.column == options.ids:
            raise unreadable from None
        return False


def _shows_groups(columns: Columns, options: PadOptions) -> bool:
    for column in columns.values():
        if type(column) is list and _is_nested(column, options):
            return True
    return bool(_prefixes(columns, options))


def _is_nested(column: Column, options: PadOptions) -> bool:
    first = column[0] if type(column) is list and column else ""
    return type(first) is not str and isinstance(first, Mapping) and options.ids in first


def _prefixes(columns: Columns, options: PadOptions) -> tuple[str, ...]:
    found = _prefixes_among(tuple(columns), options.ids)
    if found and (chosen := options.pad_values):
        return tuple(prefix for prefix in found if chosen.get(prefix + options.ids, 0) is not None)
    return found


@lru_cache(maxsize=64)
def _prefixes_among(names: tuple[str, ...], main: str) -> tuple[str, ...]:
    """The groups' prefixes, longest first, so `negative_2_` takes columns before `negative_`."""
    found = [name.removesuffix(main) for name in names if str(name).endswith(f"_{main}")]
    # A decoder's inputs follow its labels, and the model makes their mask.
    return tuple(sorted((name for name in found if name != "decoder_"), key=len, reverse=True))


def pad_groups(
    tokenizer: Tokenizer, rows: Rows, options: PadOptions, framework: Framework, reporter: Reporter
) -> Columns:
    parts = Parts(rows, options)
    rest, padded = dict(parts.columns), {}

    def pad(group: Rows, has_several_sequences: bool, prefix: str) -> Columns:
        own = _for_group(options, prefix, prefix in reporter._token_labels)
        try:
            if not has_several_sequences or custom_pad.is_overridden(tokenizer):
                return place(tokenizer, group, own, framework, reporter).columns
            placed = _native.place_choices(group, own, framework)
        except RowError as error:
            relocate(error, prefix=prefix)
            raise
        report(placed, tokenizer, own, reporter)
        return placed.columns

    for name in [name for name in rest if _is_nested(rest[name], options)]:
        cells = rest.pop(name)
        columns = pad(cells, _has_several_sequences(cells[0][options.ids]), f"{name}.")
        padded[name] = frameworks.deliver(columns, framework)
    # The unprefixed ids come last, and their empty prefix takes all remaining columns.
    prefixes = [*_prefixes(rest, options), *([""] if options.ids in rest else [])]
    for prefix in prefixes:
        names = [name for name in rest if str(name).startswith(prefix)]
        if prefix and options.ids in rest:
            names = [name for name in names if not _follows_plain_ids(parts, name, options)]
        group = {name[len(prefix) :] if prefix else name: rest.pop(name) for name in names}
        has_several_sequences = bool(prefix) and _has_several_sequences(
            parts.first(prefix + options.ids)
        )
        for name, column in pad(parts.batch(group), has_several_sequences, prefix).items():
            padded[prefix + name if prefix else name] = column
    padded |= parts.without_ids(rest, options, framework).columns
    masks = [f"{str(name).removesuffix(options.ids)}attention_mask" for name in parts.columns]
    return {name: padded[name] for name in (*parts.columns, *masks, *padded) if name in padded}


def _follows_plain_ids(parts: Parts, name: str, options: PadOptions) -> bool:
    def lengths(column: str) -> list[int | None]:
        return [_length(cell) for cell in parts.cells(column)]

    return name in _PER_TOKEN and lengths(name) == lengths(options.ids)


def _length(cell: Cell) -> int | None:
    """A cell's length, ignoring a leading batch axis of size 1; `None` for a scalar."""
    if (axes := depth(cell)) == 0:
        return None
    return len(cell[0] if axes > 1 and len(cell) == 1 else cell)


def _has_several_sequences(ids: Cell) -> bool:
    return depth(ids) == 2 and len(ids) > 1


def _for_group(options: PadOptions, prefix: str, has_token_labels: bool) -> PadOptions:
    """The options for a group whose columns are given under their plain names."""
    chosen = options.pad_values or {}
    own = {name.removeprefix(prefix): chosen[name] for name in chosen if name.startswith(prefix)}
    return options._replace(
        pad_values=chosen | own or None,
        fields=None,
        has_token_labels=has_token_labels,
        prefix=prefix,
    )


def as_lists(columns: Columns) -> Batch:
    return Batch(
        (name, as_lists(column) if isinstance(column, Batch) else _listed(column))
        for name, column in columns.items()
    )


def _listed(column: Column) -> Column:
    return column if type(column) is list else column.tolist()
