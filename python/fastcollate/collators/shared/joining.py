"""The two ends of a packed layout: the options that join rows, and the columns that part them."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

from fastcollate import _native, frameworks
from fastcollate.base.arguments import count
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
    # A line's padding counts as a document does, stops at the documents' last position, or is 0.
    padding_positions: Literal["counted", "capped", "zero"] = "capped"
    seq_idx: bool = False
    # Flash attention gets a count of offsets that is a multiple of this. `None` for no offsets.
    offsets_multiple: int | None = None
    segment_ids: bool = False
    mask: Literal["causal", "bidirectional", "padding"] | None = None
    mask_dtype: str = "float32"


def joining_of(layout: PackedFields, pad_id: int | None) -> Joining:
    if layout.block_mask not in (None, "causal", "bidirectional"):
        raise ValueError(
            f"block_mask must be 'causal', 'bidirectional' or None, not {layout.block_mask!r}"
        )
    capacity = None if layout.capacity is None else count("capacity", layout.capacity)
    return capacity, False, layout.block_mask is not None, pad_id


def line_width(joining: Joining, multiple: int = 1) -> Width:
    capacity = joining[0]
    return True, capacity, None, multiple if capacity is None else 1


def mask_dtype_name(dtype: object) -> str:
    """NumPy's and TensorFlow's dtypes have a `name`, NumPy's and JAX's types a `__name__`."""
    if dtype is None:
        return "float32"
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or dtype
    if (name := str(name).removeprefix("torch.")) not in _MASK_DTYPES:
        raise ValueError(f"mask_dtype must be one of {', '.join(_MASK_DTYPES)}, not {dtype!r}")
    return name


def add_boundaries(placed: _native.Placed, layout: PackedFields, framework: Framework) -> None:
    dtype = mask_dtype_name(layout.mask_dtype)
    # As `Boundaries(...)`, without the cost of its Python constructor.
    boundaries = tuple.__new__(
        Boundaries,
        (
            layout.position_ids_start if layout.return_position_ids else None,
            "capped",
            bool(layout.return_seq_idx),
            1 if layout.return_flash_attn_kwargs else None,
            bool(layout.return_segment_ids),
            layout.block_mask,
            # JAX would round float64's least number to minus infinity.
            "float32" if dtype == "float64" and framework == "jax" else dtype,
        ),
    )
    _native.add_boundaries(placed, boundaries, framework)
    if dtype == "bfloat16" and layout.block_mask is not None:
        columns = placed.columns
        columns["attention_mask"] = _as_bfloat16(columns["attention_mask"], framework)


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
