"""Packed layouts: the options that join rows, and the columns that mark document boundaries."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

from fastcollate import _native, frameworks
from fastcollate.base.arguments import count
from fastcollate.base.memoize import memoized
from fastcollate.base.protocols import Array, Column, Framework
from fastcollate.collators.shared.pad_options import Joining, Width

_MASK_DTYPES = ("float32", "bfloat16", "float16", "float64")


class PackedFields(Protocol):
    """What `Packed` and `DataCollatorWithFlattening` have in common."""

    @property
    def capacity(self) -> int | None: ...
    @property
    def block_mask(self) -> Literal["causal", "bidirectional"] | None: ...
    @property
    def mask_dtype(self) -> object: ...
    @property
    def position_ids_start(self) -> int: ...
    @property
    def return_position_ids(self) -> bool: ...
    @property
    def return_flash_attn_kwargs(self) -> bool: ...
    @property
    def return_seq_idx(self) -> bool: ...
    @property
    def return_segment_ids(self) -> bool: ...


class Boundaries(NamedTuple):
    """The columns to add to joined lines."""

    # `None` for no `position_ids`.
    position_ids_start: int | None
    # The padding's position ids count up like a document's ("counted"), count up no further than
    # the documents' last position ("capped"), or are all 0 ("zero").
    padding_positions: Literal["counted", "capped", "zero"] = "capped"
    seq_idx: bool = False
    # The number of flash attention's offsets is rounded up to a multiple of this. `None` adds none.
    offsets_multiple: int | None = None
    segment_ids: bool = False
    mask: Literal["causal", "bidirectional", "padding"] | None = None
    mask_dtype: str = "float32"


@memoized
def joining_of(capacity: int | None, block_mask: str | None, pad_id: int | None) -> Joining:
    if block_mask not in (None, "causal", "bidirectional"):
        raise ValueError(
            f"block_mask must be 'causal', 'bidirectional' or None, not {block_mask!r}"
        )
    return Joining(
        capacity=None if capacity is None else count("capacity", capacity),
        has_block_mask=block_mask is not None,
        pad_id=pad_id,
    )


def line_width(joining: Joining, multiple: int = 1) -> Width:
    return Width(multiple=multiple) if joining.capacity is None else Width(fixed=joining.capacity)


def mask_dtype_name(dtype: object) -> str:
    """The checked name of a mask's dtype, which may be a string or any framework's dtype."""
    if dtype is None:
        return "float32"
    # NumPy's and TensorFlow's dtypes have a `name`, NumPy's and JAX's types a `__name__`.
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or dtype
    if (name := str(name).removeprefix("torch.")) not in _MASK_DTYPES:
        raise ValueError(f"mask_dtype must be one of {', '.join(_MASK_DTYPES)}, not {dtype!r}")
    return name


def add_boundaries(placed: _native.Placed, layout: PackedFields, framework: Framework) -> None:
    boundaries = _boundaries(
        layout.position_ids_start if layout.return_position_ids else None,
        layout.return_seq_idx,
        layout.return_flash_attn_kwargs,
        layout.return_segment_ids,
        layout.block_mask,
        layout.mask_dtype,
        framework,
    )
    _native.add_boundaries(placed, boundaries, framework)
    if boundaries.mask is not None and boundaries.mask_dtype == "bfloat16":
        columns = placed.columns
        columns["attention_mask"] = _as_bfloat16(columns["attention_mask"], framework)


@memoized
def _boundaries(
    position_ids_start: int | None,
    has_seq_idx: bool,
    has_offsets: bool,
    has_segment_ids: bool,
    block_mask: Literal["causal", "bidirectional"] | None,
    mask_dtype: object,
    framework: Framework,
) -> Boundaries:
    dtype = mask_dtype_name(mask_dtype)
    return Boundaries(
        position_ids_start=position_ids_start,
        seq_idx=bool(has_seq_idx),
        offsets_multiple=1 if has_offsets else None,
        segment_ids=bool(has_segment_ids),
        mask=block_mask,
        # JAX would round float64's least number to minus infinity.
        mask_dtype="float32" if dtype == "float64" and framework == "jax" else dtype,
    )


def _as_bfloat16(bits: Array, framework: Framework) -> Column:
    if framework == "pt":
        import torch

        return torch.from_numpy(bits).view(torch.bfloat16)
    if framework == "tf":
        import tensorflow as tf

        return tf.bitcast(frameworks.wrapper("tf")(bits), tf.bfloat16)
    try:
        import ml_dtypes
    except ModuleNotFoundError as error:
        raise ImportError(
            "NumPy has no bfloat16 of its own: run `pip install ml_dtypes`, or pass another "
            "mask_dtype"
        ) from error
    return bits.view(ml_dtypes.bfloat16)
