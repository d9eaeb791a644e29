"""Lays a batch's tensors out in one block, so that one transfer moves them all."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

ALIGNMENT = 64

# The types that NumPy has too. Tensors of any other are left to torch.
_PLAIN_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN_DTYPES |= {torch.float16, torch.float32, torch.float64}


class Slot(NamedTuple):
    """A tensor's place in a block. `offset` counts its own elements."""

    dtype: Any
    shape: tuple[int, ...]
    offset: int


def plain_tensors(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that are nothing but numbers in the host's memory."""
    return {
        name: column
        for name, column in columns.items()
        if type(column) is torch.Tensor
        and column.is_cpu
        and column.dtype in _PLAIN_DTYPES
        and column.layout is torch.strided
        and not (column.requires_grad or column.is_nested or column.is_neg())
    }


def pack(
    tensors: Mapping[str, Any], allocate: Callable[[int], Any]
) -> tuple[Any, dict[str, Slot], dict[str, Any]]:
    """Copies the tensors into a new block of bytes. Returns it, their slots and their views."""
    slots, size = {}, 0
    for name, tensor in tensors.items():
        slots[name] = Slot(tensor.dtype, tuple(tensor.shape), size // tensor.itemsize)
        size += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
    block = allocate(size)
    copies = views(block, slots)
    for name, tensor in tensors.items():
        # torch's own copy would wake its thread pool.
        copies[name].numpy()[...] = tensor.numpy()
    return block, slots, copies


def views(block: Any, slots: Mapping[str, Slot]) -> dict[str, Any]:
    """A tensor for each slot.

    Slices of the block would share one version counter, so that editing one column in place would
    break `backward()` through another. Each of these has its own.
    """
    storage = block.untyped_storage()
    return {
        name: block.new_empty(0, dtype=dtype).set_(storage, offset, shape)
        for name, (dtype, shape, offset) in slots.items()
    }


def share(tensors: Mapping[str, Any]) -> tuple[Any, dict[str, Slot]]:
    def allocate(size: int) -> Any:
        return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))

    return pack(tensors, allocate)[:2]


def _pinned(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _apply(columns: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a method on whatever has it, inside dicts and lists too."""
    if callable(getattr(columns, method, None)):
        return getattr(columns, method)(*args, **kwargs)
    if type(columns) is dict:
        return {name: _apply(item, method, *args, **kwargs) for name, item in columns.items()}
    if type(columns) in (list, tuple):
        return type(columns)(_apply(item, method, *args, **kwargs) for item in columns)
    return columns


def pin(columns: Mapping[str, Any]) -> dict[str, Any]:
    pinned = pack(plain_tensors(columns), _pinned)[2]
    return {
        name: pinned[name] if name in pinned else _apply(column, "pin_memory")
        for name, column in columns.items()
    }


def move(columns: Mapping[str, Any], device: Any, non_blocking: bool) -> dict[str, Any]:
    if isinstance(device, torch.dtype):
        warnings.warn("Batch.to takes a device; the dtypes stay as they are", stacklevel=3)
        return {}
    moved = {}
    if torch.device(device).type == "cuda" and (tensors := plain_tensors(columns)):
        block, slots, _ = pack(tensors, _pinned)
        moved = views(block.to(device, non_blocking=non_blocking), slots)
    for name, column in columns.items():
        if name not in moved:
            moved[name] = _apply(column, "to", device=device, non_blocking=non_blocking)
    return moved


def separate(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Copies tensors out of their block, since `torch.save` refuses a storage of mixed dtypes."""

    def is_in_block(column: Any) -> bool:
        is_dense = type(column) is torch.Tensor and column.layout is torch.strided
        return is_dense and column.is_leaf and column.untyped_storage().nbytes() > column.nbytes

    return {
        name: column.detach().clone().requires_grad_(column.requires_grad)
        if is_in_block(column)
        else column
        for name, column in columns.items()
    }
