"""Rows of several sequences, as in `anchor_input_ids` or `{"query": {"input_ids": ...}}`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from fastcollate import _native, frameworks
from fastcollate.collation import own_pad
from fastcollate.collation.causal import PROMPT_MASKS
from fastcollate.collation.pad_options import PadOptions, Warn
from fastcollate.collation.padder import pad_rows, warn_of_ambiguous
from fastcollate.collation.parts import Parts, depth
from fastcollate.frameworks.batch import Batch

_ORDINARY = frozenset({"input_ids", "attention_mask", "token_type_ids", "label", "labels"})
# Columns of the plain ids whose names look like those of a group, as beside `completion_input_ids`.
_LOOK_PREFIXED = (
    *own_pad.STANDARD,
    *PROMPT_MASKS,
    *("label_ids", "word_ids", "position_ids", "offset_mapping"),
)


def pad_sequences(
    tokenizer: Any, rows: Any, layout: PadOptions, framework: str, warn: Warn
) -> dict[str, Any]:
    """Pads rows of one sequence or of several.

    Nearly all have one. So they are padded as such first, and the result says if that was right:
    asking the rows would cost every batch a second reading.
    """
    if type(rows) is not list and hasattr(rows, "__next__"):
        rows = list(rows)
    try:
        if own_pad.is_overridden(tokenizer):
            padded = own_pad.pad_rows(tokenizer, rows, layout, framework, "any")
        else:
            padded = _native.pad_columns(rows, layout, framework, "any")
    except ValueError as error:
        if not _is_due_to_groups(error, rows, layout):
            raise
    else:
        columns = padded.columns
        if _ORDINARY.issuperset(columns) or not _shows_groups(columns, layout):
            warn_of_ambiguous(padded, layout, warn)
            return columns
    return pad_groups(tokenizer, rows, layout, framework, warn)


def has_groups(rows: Any, layout: PadOptions) -> bool:
    return _shows_groups(Parts(rows, layout).columns, layout)


def _is_due_to_groups(error: ValueError, rows: Any, layout: PadOptions) -> bool:
    try:
        return has_groups(rows, layout)
    except ValueError as unreadable:
        # Rows of groups need no plain ids, so that lack is not what is wrong with them.
        if f"{layout.main!r}: missing;" in str(error):
            raise unreadable from None
        return False


def _shows_groups(columns: dict[str, Any], layout: PadOptions) -> bool:
    for column in columns.values():
        if type(column) is list and _is_nested(column, layout):
            return True
    return bool(_prefixes(columns, layout))


def _is_nested(column: Any, layout: PadOptions) -> bool:
    first = column[0] if type(column) is list and column else ""
    return type(first) is not str and isinstance(first, Mapping) and layout.main in first


def _prefixes(columns: dict[str, Any], layout: PadOptions) -> tuple[str, ...]:
    found = _prefixes_among(tuple(columns), layout.main)
    if found and (chosen := layout.pad_values):
        return tuple(prefix for prefix in found if chosen.get(prefix + layout.main, 0) is not None)
    return found


@lru_cache(maxsize=64)
def _prefixes_among(names: tuple[Any, ...], main: str) -> tuple[str, ...]:
    """Longest first, so that `negative_2_` takes its columns before `negative_` does."""
    found = [name.removesuffix(main) for name in names if str(name).endswith(f"_{main}")]
    # A decoder's inputs follow its labels, and the model makes their mask.
    return tuple(sorted((name for name in found if name != "decoder_"), key=len, reverse=True))


def pad_groups(
    tokenizer: Any, rows: Any, layout: PadOptions, framework: str, warn: Warn
) -> dict[str, Any]:
    parts = Parts(rows, layout)
    rest, padded = dict(parts.columns), {}

    def pad(group: Any, is_several: bool, spell: Callable[[str], str]) -> dict[str, Any]:
        return _pad_group(tokenizer, group, is_several, layout, framework, warn, spell)

    for name in [name for name in rest if _is_nested(rest[name], layout)]:
        cells = rest.pop(name)
        columns = pad(cells, _is_several(cells[0][layout.main]), f"{name}.".__add__)
        padded[name] = frameworks.deliver(columns, framework)
    # Last, the empty prefix of the plain ids takes all that is left.
    prefixes = [*_prefixes(rest, layout), *([""] if layout.main in rest else [])]
    for prefix in prefixes:
        names = [name for name in rest if str(name).startswith(prefix)]
        if prefix and layout.main in rest:
            names = [name for name in names if not _follows_plain_ids(parts, name, layout)]
        group = {name[len(prefix) :] if prefix else name: rest.pop(name) for name in names}
        is_several = bool(prefix) and _is_several(parts.first(prefix + layout.main))
        for name, column in pad(parts.batch(group), is_several, prefix.__add__).items():
            padded[prefix + name if prefix else name] = column
    padded |= parts.without_ids(rest, layout, framework)
    masks = [f"{str(name).removesuffix(layout.main)}attention_mask" for name in parts.columns]
    return {name: padded[name] for name in (*parts.columns, *masks, *padded) if name in padded}


def _follows_plain_ids(parts: Parts, name: str, layout: PadOptions) -> bool:
    def lengths(column: str) -> list[int | None]:
        return [_length(cell) for cell in parts.cells(column)]

    return name in _LOOK_PREFIXED and lengths(name) == lengths(layout.main)


def _length(cell: Any) -> int | None:
    """Without the first axis of a tokenizer's tensors."""
    if (axes := depth(cell)) == 0:
        return None
    return len(cell[0] if axes > 1 and len(cell) == 1 else cell)


def _is_several(ids: Any) -> bool:
    return depth(ids) == 2 and len(ids) > 1


def _pad_group(
    tokenizer: Any,
    group: Any,
    is_several: bool,
    layout: PadOptions,
    framework: str,
    warn: Warn,
    spell: Callable[[str], str],
) -> dict[str, Any]:
    """Pads a group whose columns have their plain names. `spell` gives the user's name of one."""

    def respell(message: str) -> str:
        return re.sub(r"(column '|pad_values=\{')([^']*)", lambda m: m[1] + spell(m[2]), message)

    def warn_of_group(topic: str, message: str) -> None:
        warn(spell(topic), respell(message).replace(f" {layout.main} ", f" {spell(layout.main)} "))

    prefix, chosen = spell(""), layout.pad_values or {}
    own = {name.removeprefix(prefix): chosen[name] for name in chosen if name.startswith(prefix)}
    layout = layout._replace(pad_values=chosen | own or None, fields=None)
    try:
        if is_several and not own_pad.is_overridden(tokenizer):
            padded = _native.pad_choices(group, layout, framework)
            warn_of_ambiguous(padded, layout, warn_of_group)
            return padded.columns
        return pad_rows(tokenizer, group, layout, framework, warn_of_group).columns
    except ValueError as error:
        error.args = (respell(str(error)),)
        raise


def as_lists(columns: dict[str, Any]) -> Batch:
    return Batch(
        (name, as_lists(column) if isinstance(column, Batch) else _listed(column))
        for name, column in columns.items()
    )


def _listed(column: Any) -> Any:
    return column if type(column) is list else column.tolist()
