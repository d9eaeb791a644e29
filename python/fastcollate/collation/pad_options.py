"""Turns a collator's fields and its tokenizer's attributes into the extension's options.

Both may change between batches, so this runs on every call and must stay cheap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fastcollate.collation.traits import traits_of
from fastcollate.options import HUGE, count

# What the labels are. `Task` in the bindings explains each.
Task = Literal[
    "any",
    "tagging",
    "sequences",
    "decoding",
    "objective",
    "objective_on_labels",
    "relabelling",
    "ids_only",
]
PadValues = Mapping[str, float | None]
# Takes a topic and a message.
Warn = Callable[[str, str], None]
# Whether to pad at all, the fixed width, the buckets, and the multiple to round up to.
Width = tuple[bool, int | None, Sequence[int] | None, int]
LONGEST: Width = (True, None, None, 1)


class PadOptions(NamedTuple):
    main: str
    pad_id: Any
    pad_type_id: Any
    is_left: bool
    adds_mask: bool
    width: Width
    # Whether the fixed width is the tokenizer's `model_max_length`, which labels do not follow.
    is_model_width: bool
    # The length to truncate to, and whether from the left.
    cut: tuple[int, bool] | None
    pad_values: dict[str, float | None] | None
    fields: Sequence[str] | None
    # A further column that must have one value for each token.
    loss_mask: str | None


def is_left(option: str, side: Any) -> bool:
    if side != "right" and side != "left":
        raise ValueError(f"{option} must be 'left' or 'right', not {side!r}")
    return bool(side == "left")


def field_names(fields: Any) -> Sequence[str]:
    if isinstance(fields, str) or len(set(fields)) < len(fields):
        raise ValueError(f"columns must be a sequence of different names, not {fields!r}")
    return list(fields)


def width_of(multiple_of: Any, buckets: Any, pads: bool = True, fixed: int | None = None) -> Width:
    if buckets is not None:
        if not pads or fixed is not None:
            raise ValueError("pad_to_buckets chooses the width, so it needs padding=True")
        if not hasattr(buckets, "__len__") or len(buckets) == 0:
            raise ValueError(f"pad_to_buckets must be a sequence of widths, not {buckets!r}")
        buckets = [count("each of pad_to_buckets", bucket) for bucket in buckets]
    multiple = 1 if multiple_of is None else count("pad_to_multiple_of", multiple_of)
    return pads, fixed, buckets, multiple


def pad_options_of(
    tokenizer: Any,
    warn: Warn,
    padding: Any = True,
    max_length: int | None = None,
    multiple_of: int | None = None,
    truncation: Any = False,
    buckets: Sequence[int] | None = None,
    pad_values: PadValues | None = None,
    fields: Sequence[str] | None = None,
    loss_mask: str | None = None,
) -> PadOptions:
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
        ),
    )


def _limits(
    tokenizer: Any, warn: Warn, padding: Any, max_length: int | None, truncation: Any
) -> tuple[bool, int | None, tuple[int, bool] | None]:
    # `padding` may be a member of transformers' `PaddingStrategy`.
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
