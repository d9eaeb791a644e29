"""Checks a finished batch against its budget. A plan can't foresee what a wrapper does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Column
from fastcollate.collators.shared.spec import CollatorSpec

_UNWRAP = "if a function wraps the collator, decorate it with functools.wraps(collator)"


def check_budget(
    batch: object,
    spec: CollatorSpec,
    max_tokens: int | None,
    pack: int | None,
    batch_size: int | None,
) -> None:
    """Raises if `batch`, made by a collator with this `spec`, is larger than was asked for."""
    if not isinstance(batch, Mapping):
        return
    if max_tokens is not None:
        for name, column, tokens in _sequences(batch, spec):
            if tokens > max_tokens:
                raise RowError(
                    f"the collator made the shape {tuple(column.shape)}, more than "
                    f"max_tokens={max_tokens}; add tokens to the data and not while collating, "
                    f"set the padding before planning the batches, and {_UNWRAP}",
                    None,
                    name,
                )
    if pack is not None and hasattr(ids := batch.get(spec.ids), "shape"):
        _check_packs(ids, spec, pack, batch_size or 1)


def _sequences(
    batch: Mapping[str, Column], spec: CollatorSpec
) -> Iterator[tuple[str, Column, int]]:
    """Each column of tokens, with its lines × width."""
    for name, column in batch.items():
        shape = getattr(column, "shape", None)
        if shape is None:
            if isinstance(column, Mapping) and hasattr(column.get(spec.ids), "shape"):
                ids = column[spec.ids]
                yield f"{name}.{spec.ids}", ids, math.prod(ids.shape)
        elif name in (spec.ids, spec.audio):
            # Further axes are the features of a frame, unless the mask has them too.
            mask = getattr(batch.get("attention_mask"), "shape", ())
            has_choices = spec.has_choices or (len(mask) == 3 and tuple(mask) == tuple(shape))
            yield name, column, math.prod(shape if has_choices else shape[:2])
        elif (
            name in spec.targets
            or str(name).endswith(f"_{spec.ids}")
            or (
                name == "labels"
                and len(shape) == 2
                and not spec.audio
                and _is_padded_apart(column, batch, spec)
            )
        ):
            yield name, column, math.prod(shape)


def _is_padded_apart(labels: Column, batch: Mapping[str, Column], spec: CollatorSpec) -> bool:
    """Whether `labels` are token sequences with their own width, and not a score for each class."""
    shape = getattr(batch.get(spec.ids), "shape", ())
    if tuple(shape) == tuple(labels.shape) or "int" not in str(labels.dtype):
        return False
    values = _on_host(labels)
    if spec.layout is None:
        # An unknown collator's targets may all be of one length, with no -100. So any value other
        # than 0 or 1 is taken for a token.
        return bool(((values != 0) & (values != 1)).any())
    return bool((values == -100).any())


def _check_packs(ids: Column, spec: CollatorSpec, pack: int, packs: int) -> None:
    shape, capacity, multiple = tuple(ids.shape), spec.width.fixed, spec.width.multiple
    if spec.layout != "packed" and len(shape) > 1 and shape[0] > packs:
        raise ValueError(
            f"pack joins rows, but the collator kept them apart, in {spec.ids} of shape {shape}; "
            f"pass max_tokens instead. Or use a collator that joins them, and {_UNWRAP}"
        )
    tokens, most = math.prod(shape[:2]), pack * packs
    if tokens > most and capacity is not None and len(shape) == 2:
        # A line may be padded up to the capacity. Its padding is a run of its last id.
        lines = _on_host(ids)
        is_token = np.logical_or.accumulate((lines != lines[:, -1:])[:, ::-1], axis=1)
        tokens = int(is_token.sum())
    if tokens > -(-most // multiple) * multiple:
        limit = f"pack={pack}" if packs == 1 else f"{packs} packs of {pack}"
        raise RowError(
            f"the collator made {tokens} tokens in the shape {shape}, more than {limit}; add "
            f"tokens to the data and not while collating, and {_UNWRAP}",
            None,
            spec.ids,
        )


def _on_host(column: Column) -> Column:
    return np.asarray(column if getattr(column, "is_cpu", True) else column.cpu())
