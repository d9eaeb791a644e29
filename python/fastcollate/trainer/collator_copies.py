"""Copies of the trainer's collator in another layout. The user's collator is never changed."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastcollate.base.protocols import CollateFn
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.collators.shared.packed import Packed


def packed(collator: CollateFn) -> CollateFn:
    """The collator with a packed layout, or unchanged if its class has none."""
    if spec_of(collator).layout == "packed":
        return collator
    if hasattr(collator, "layout"):
        return _changed(collator, layout=Packed())
    return _changed(collator, padding_free=True) if hasattr(collator, "padding_free") else collator


def padded(collator: CollateFn) -> CollateFn:
    """The collator without its packed `layout`."""
    has_layout = isinstance(getattr(collator, "layout", None), Packed)
    return _changed(collator, layout=None) if has_layout else collator


def options_of(collator: CollateFn) -> Packed | DataCollatorWithFlattening | None:
    """The object that holds the collator's packing options. trl's collator has none."""
    holder = getattr(collator, "layout", collator)
    return holder if isinstance(holder, Packed | DataCollatorWithFlattening) else None


def with_options(collator: CollateFn, options: Mapping[str, Any]) -> CollateFn:
    """The collator with these options of `Packed`, except any that the user has set."""
    if (holder := options_of(collator)) is None:
        return collator
    unset = {
        name: value
        for name, value in options.items()
        if value != getattr(holder, name) == getattr(Packed, name)
    }
    if isinstance(holder, Packed) and unset:
        return _changed(collator, layout=replace(holder, **unset))
    return _changed(collator, **unset)


def _changed(collator: CollateFn, **fields: object) -> CollateFn:
    if fields:
        collator = copy.copy(collator)
        vars(collator).update(fields)
    return collator
