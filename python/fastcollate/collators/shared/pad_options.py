"""Turns a collator's fields and its tokenizer's attributes into the extension's options.

Both may change between batches, so this runs on every call and must stay cheap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Literal, NamedTuple

from fastcollate.base.arguments import HUGE, count
from fastcollate.base.protocols import PadValues, Tokenizer
from fastcollate.collators.shared.tokenizer_fields import pad_roles, traits_of

# It may be a member of transformers' `PaddingStrategy`.
Padding = bool | str | Enum
# Takes a topic and a message.
Warn = Callable[[str, str], None]
# Whether to pad at all, the fixed width, the buckets, and the multiple to round up to.
Width = tuple[bool, int | None, Sequence[int] | None, int]
LONGEST: Width = (True, None, None, 1)
# The capacity, whether each row keeps a line to itself, whether a block mask is to follow, and the
# id that fills the lines.
Joining = tuple[int | None, bool, bool, int | None]


class Task(NamedTuple):
    """What a collator does with the columns."""

    # `Labels` in the bindings explains each.
    labels: Literal[
        "any", "per token", "sequence", "decoded", "flattened", "compared", "replaced"
    ] = "any"
    label_pad: int = -100
    # Whether a kernel goes on to read the ids, one document at a time.
    has_objective: bool = False
    # The columns to keep besides the ids and what marks their documents; `None` for all.
    only: Sequence[str] | None = None
    # Whether the ids get the framework's widest integers. With `joining`, it says that the lines
    # are the batch's: then every column gets them, and there must be a token.
    is_long: bool = False
    # Whether columns of text are kept, though they are not in `only`.
    keeps_strings: bool = False
    # Whether to note the columns outside `only` that a model would have used.
    reports_dropped: bool = False


ANY: Task = Task()


class PadOptions(NamedTuple):
    """The extension reads these by position."""

    # The name of the column of ids.
    ids: str
    pad_id: float | None
    pad_type_id: int = 0
    is_left: bool = False
    adds_mask: bool = False
    width: Width = LONGEST
    # Whether the fixed width is the tokenizer's `model_max_length`, which labels do not follow.
    is_model_width: bool = False
    # The length to truncate to, and whether from the left.
    cut: tuple[int, bool] | None = None
    pad_values: dict[str, float | None] | None = None
    fields: Sequence[str] | None = None
    # A further column that must have one value for each token.
    loss_mask: str | None = None
    # `None` to pad.
    joining: Joining | None = None
    # To remove the rows' own padding: whether the pad token also begins texts, and also ends them.
    unpadding: tuple[bool, bool] | None = None
    # Whether an earlier batch showed the labels to be one for each token.
    has_token_labels: bool = False
    # Whether each id is a frame of features.
    has_features: bool = False
    # What the user's names of these columns begin with, for advice that names one.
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
    return pads, fixed, buckets, multiple


def joined_options(
    joining: Joining,
    fields: Sequence[str] | None,
    loss_mask: str | None = None,
    multiple: int = 1,
    has_media: bool = False,
) -> PadOptions:
    """For a collator that joins rows, and has no tokenizer."""
    names, width = None if fields is None else field_names(fields), (True, None, None, multiple)
    return PadOptions(
        "input_ids",
        joining[3],
        0,
        False,
        False,
        width,
        False,
        None,
        None,
        names,
        loss_mask,
        joining,
        None,
        False,
        False,
        "",
        has_media,
    )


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
    """`join` gives a packed layout's options for the tokenizer's pad id."""
    pad_id, pad_type_id, side, names = traits_of(tokenizer)
    if padding is True and max_length is None and not truncation:
        pads, fixed, cut = True, None, None
    else:
        pads, fixed, cut = _limits(tokenizer, warn, padding, max_length, truncation)
    # As `PadOptions(...)`, without the cost of its Python constructor.
    return tuple.__new__(
        PadOptions,
        (
            names[0],
            pad_id,
            pad_type_id,
            side != "right" and is_left("padding_side", side),
            "attention_mask" in names,
            (pads, fixed, None, 1)
            if multiple_of is None and buckets is None
            else width_of(multiple_of, buckets, pads, fixed),
            fixed is not None and max_length is None,
            cut,
            None if pad_values is None else dict(pad_values),
            None if fields is None else field_names(fields),
            loss_mask,
            None if join is None else join(pad_id),
            pad_roles(tokenizer) if removes_padding else None,
            has_token_labels,
            False,
            "",
            False,
            field_names(concatenate, "concatenate") if concatenate else None,
        ),
    )


def _limits(
    tokenizer: Tokenizer,
    warn: Warn,
    padding: Padding,
    max_length: int | None,
    truncation: bool | str | None,
) -> tuple[bool, int | None, tuple[int, bool] | None]:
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
        return pads, None, None

    if max_length is not None:
        limit = count("max_length", max_length, least=0)
    else:
        limit = int(getattr(tokenizer, "model_max_length", HUGE))
        # transformers marks a model without a limit by a huge number, and then doesn't pad.
        if limit >= HUGE:
            return pads and strategy != "max_length", None, None
    side = getattr(tokenizer, "truncation_side", "right")
    cut = (limit, is_left("truncation_side", side)) if truncation else None
    return pads, limit if strategy == "max_length" else None, cut
