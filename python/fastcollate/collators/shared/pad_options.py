"""Turns a collator's fields and its tokenizer's attributes into the extension's options.

Fields and attributes may change between batches, so this runs on every call and must stay cheap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Literal, NamedTuple

from fastcollate.base.arguments import HUGE, count
from fastcollate.base.memoize import memoized
from fastcollate.base.protocols import PadValues, Tokenizer
from fastcollate.collators.shared.tokenizer_fields import (
    STOCK,
    PadRoles,
    Traits,
    ask_traits,
    pad_roles,
)

# The type of `padding=`. The enum is transformers' `PaddingStrategy`.
Padding = bool | str | Enum
# What the rows' labels are taken to be. `Labels` in the bindings explains each.
Labels = Literal["any", "per token", "sequence", "decoded", "flattened", "compared", "replaced"]
# Takes a topic and a message.
Warn = Callable[[str, str], None]


class Width(NamedTuple):
    """How a batch's width is chosen. By default it is that of the longest row."""

    pads: bool = True
    fixed: int | None = None
    buckets: Sequence[int] | None = None
    # The width is rounded up to a multiple of this.
    multiple: int = 1


LONGEST = Width()


class Truncation(NamedTuple):
    length: int
    is_left: bool = False


class Joining(NamedTuple):
    """How rows are joined on lines. By default all share one line."""

    # The width of a line.
    capacity: int | None = None
    # Whether each row keeps a line to itself.
    is_per_row: bool = False
    # Whether a block mask will be added, whose size is then checked early.
    has_block_mask: bool = False
    # The id that fills the lines.
    pad_id: int | None = 0


class Task(NamedTuple):
    """What a collator does with the columns."""

    labels: Labels = "any"
    label_pad: int = -100
    # Whether a kernel goes on to read the ids, one document at a time.
    has_objective: bool = False
    # The columns to keep besides the ids and what marks their documents; `None` for all.
    only: Sequence[str] | None = None
    # Whether the ids get the framework's widest integers. With `joining`, it also means that the
    # joined lines are the final batch: every column then gets those integers, and a batch with no
    # tokens is an error.
    widens_ids: bool = False
    # Whether columns of text are kept, though they are not in `only`.
    keeps_strings: bool = False
    # Whether to note the columns outside `only` that a model would have used.
    reports_dropped: bool = False


ANY: Task = Task()


@memoized
def task_with_labels(labels: Labels, label_pad: int, is_packed: bool) -> Task:
    return Task(labels, label_pad, widens_ids=is_packed)


class PadOptions(NamedTuple):
    """How to place the rows. The bindings' `options.rs` has the same fields, and checks that."""

    # The name of the column of ids.
    ids: str
    pad_id: float | None
    pad_type_id: int = 0
    is_left: bool = False
    adds_mask: bool = False
    width: Width = LONGEST
    # Whether the fixed width is the tokenizer's `model_max_length`, which labels do not follow.
    is_model_width: bool = False
    cut: Truncation | None = None
    pad_values: dict[str, float | None] | None = None
    fields: Sequence[str] | None = None
    # A further column that must have one value for each token.
    loss_mask: str | None = None
    # `None` to pad.
    joining: Joining | None = None
    # Given only if the rows' own padding is to be removed.
    unpadding: PadRoles | None = None
    # Whether an earlier batch showed the labels to be one for each token.
    has_token_labels: bool = False
    # Whether each id is a frame of features.
    has_features: bool = False
    # The prefix of these columns in the user's rows, such as "query_", for use in messages.
    prefix: str = ""
    # Whether to concatenate the known columns of images and videos, and which further ones.
    has_media: bool = False
    concatenated: Sequence[str] | None = None


def is_left(option: str, side: str) -> bool:
    if side != "right" and side != "left":
        raise ValueError(f"{option} must be 'left' or 'right', not {side!r}")
    return bool(side == "left")


_MOST_FIELDS = 2**20


def field_names(fields: Sequence[str], option: str = "columns") -> Sequence[str]:
    if len(fields) > _MOST_FIELDS:
        raise ValueError(f"{option} has {len(fields):,} names; give at most {_MOST_FIELDS:,}")
    if isinstance(fields, str) or len(set(fields)) < len(fields):
        raise ValueError(f"{option} must be a sequence of different names, not {fields!r}")
    return list(fields)


def width_of(
    multiple_of: int | None,
    buckets: Sequence[int] | None,
    pads: bool = True,
    fixed: int | None = None,
) -> Width:
    if buckets is not None:
        if not pads or fixed is not None:
            raise ValueError("pad_to_buckets chooses the width, so it needs padding=True")
        if not hasattr(buckets, "__len__") or len(buckets) == 0:
            raise ValueError(f"pad_to_buckets must be a sequence of widths, not {buckets!r}")
        buckets = [count("each of pad_to_buckets", bucket) for bucket in buckets]
    multiple = 1 if multiple_of is None else count("pad_to_multiple_of", multiple_of)
    return Width(pads, fixed, buckets, multiple)


def pad_options_of(
    tokenizer: Tokenizer,
    warn: Warn,
    padding: Padding = True,
    max_length: int | None = None,
    multiple_of: int | None = None,
    truncation: bool | str | None = False,
    buckets: Sequence[int] | None = None,
    pad_values: PadValues | None = None,
    fields: Sequence[str] | None = None,
    loss_mask: str | None = None,
    removes_padding: bool = False,
    has_token_labels: bool = False,
    join: Callable[[int | None], Joining] | None = None,
    concatenate: Sequence[str] = (),
) -> PadOptions:
    """Builds the options for one call. `join` maps the pad id to a packed layout's options."""
    traits = STOCK.traits_of(tokenizer) or ask_traits(tokenizer)
    limits = _NO_LIMITS
    if padding is not True or max_length is not None or truncation:
        limits = _limits(tokenizer, warn, padding, max_length, truncation)
    joining = None if join is None else join(traits[1])
    unpadding = pad_roles(tokenizer) if removes_padding else None
    return _options(
        traits,
        limits,
        multiple_of,
        buckets,
        pad_values,
        fields,
        loss_mask,
        joining,
        unpadding,
        has_token_labels,
        concatenate,
    )


@memoized
def _options(
    traits: Traits,
    limits: _Limits,
    multiple_of: int | None,
    buckets: Sequence[int] | None,
    pad_values: PadValues | None,
    fields: Sequence[str] | None,
    loss_mask: str | None,
    joining: Joining | None,
    unpadding: PadRoles | None,
    has_token_labels: bool,
    concatenate: Sequence[str],
) -> PadOptions:
    ids, pad_id, pad_type_id, side, adds_mask = traits
    return PadOptions(
        ids=ids,
        pad_id=pad_id,
        pad_type_id=pad_type_id,
        is_left=is_left("padding_side", side),
        adds_mask=adds_mask,
        width=width_of(multiple_of, buckets, limits.pads, limits.fixed),
        is_model_width=limits.is_model_width,
        cut=limits.cut,
        pad_values=None if pad_values is None else dict(pad_values),
        fields=None if fields is None else field_names(fields),
        loss_mask=loss_mask,
        joining=joining,
        unpadding=unpadding,
        has_token_labels=has_token_labels,
        concatenated=field_names(concatenate, "concatenate") if concatenate else None,
    )


class _Limits(NamedTuple):
    """The combined effect of `padding`, `max_length` and `truncation`."""

    pads: bool = True
    fixed: int | None = None
    is_model_width: bool = False
    cut: Truncation | None = None


_NO_LIMITS = _Limits()


def _limits(
    tokenizer: Tokenizer,
    warn: Warn,
    padding: Padding,
    max_length: int | None,
    truncation: bool | str | None,
) -> _Limits:
    strategy = getattr(padding, "value", padding)
    if strategy not in (True, False, "longest", "max_length", "do_not_pad"):
        raise ValueError(
            f"padding must be True, False, 'longest', 'max_length' or 'do_not_pad', not {padding!r}"
        )
    if truncation not in (True, False, None, "longest_first", "only_first", "do_not_truncate"):
        raise ValueError(f"truncation must be True or False, not {truncation!r}")
    truncation = truncation and truncation != "do_not_truncate"
    pads = strategy not in (False, "do_not_pad")
    if strategy != "max_length" and not truncation:
        if padding is True:
            warn(
                "max_length",
                "max_length has no effect here; set padding='max_length' to pad to it, "
                "or truncation=True to cut rows to it",
            )
        return _Limits(pads)

    if max_length is not None:
        limit = count("max_length", max_length, least=0)
    else:
        limit = int(getattr(tokenizer, "model_max_length", HUGE))
        # transformers marks a model without a limit by a huge number, and then doesn't pad.
        if limit >= HUGE:
            return _Limits(pads and strategy != "max_length")
    side = getattr(tokenizer, "truncation_side", "right")
    cut = Truncation(limit, is_left("truncation_side", side)) if truncation else None
    fixed = limit if strategy == "max_length" else None
    return _Limits(pads, fixed, fixed is not None and max_length is None, cut)
