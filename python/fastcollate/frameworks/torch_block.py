"""Lays a batch's tensors out in one block, so that one transfer moves them all."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import torch

ALIGNMENT = 64
_CPU = torch.device("cpu")

# The types that NumPy has too. Tensors of any other are left to torch.
_PLAIN_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN_DTYPES |= {torch.float16, torch.float32, torch.float64}


class Slot(NamedTuple):
    name: str
    dtype: Any
    shape: tuple[int, ...]
    # In bytes.
    start: int


class Plan(NamedTuple):
    """Where tensors lie in a block.

    Making a tensor costs a third of what a small copy to the GPU does. So the block takes the
    dtype and the width of the first columns, and one call splits off all that are alike.
    """

    slots: tuple[Slot, ...]
    dtype: Any
    shape: tuple[int, ...]
    # How many slots come from the split, and the rows of each part of it.
    alike: int
    parts: tuple[int, ...]


class Block(NamedTuple):
    memory: Any
    plan: Plan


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
        # An empty tensor has nothing to move.
        and column.numel()
    }


@lru_cache(maxsize=1024)
def _plan(columns: tuple[tuple[str, Any, tuple[int, ...]], ...]) -> Plan:
    slots, size = [], 0
    for name, dtype, shape in columns:
        slots.append(Slot(name, dtype, tuple(shape), size))
        size += -(-prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    _, dtype, shape, _ = slots[0]
    first = prod(shape) * dtype.itemsize
    if first % ALIGNMENT:
        return Plan(tuple(slots), torch.uint8, (size,), 0, ())
    alike = len(list(takewhile(lambda slot: (slot.dtype, slot.shape) == (dtype, shape), slots)))
    rows = -(-size // (first // shape[0]))
    rest = rows - alike * shape[0]
    return Plan(
        tuple(slots), dtype, (rows, *shape[1:]), alike, (shape[0],) * alike + (rest,) * (rest > 0)
    )


def pack(tensors: Mapping[str, Any], allocate: Callable[[Plan], Any]) -> Block:
    """Copies one or more of `plain_tensors` into a new block."""
    plan = _plan(tuple([(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]))
    memory = allocate(plan)
    address = memory.data_ptr()
    for slot, tensor in zip(plan.slots, tensors.values(), strict=True):
        # Sound because the plan was made for these sizes. torch's copy would need a tensor for
        # each slot, and would wake its thread pool.
        source = tensor.contiguous()
        ctypes.memmove(address + slot.start, source.data_ptr(), source.nbytes)
    return Block(memory, plan)


def views(memory: Any, plan: Plan) -> dict[str, Any]:
    """A tensor for each slot.

    Ordinary slices would share one version counter, so that editing one column in place would
    break `backward()` through another. `unsafe_split_with_sizes` and `.data` give each its own.
    """
    parts = memory.unsafe_split_with_sizes(plan.parts) if plan.alike else ()
    tensors = {plan.slots[at].name: parts[at] for at in range(plan.alike)}
    for name, dtype, shape, start in plan.slots[plan.alike :]:
        blank = memory.data if dtype is plan.dtype else memory.new_empty(0, dtype=dtype)
        tensors[name] = blank.set_(memory.untyped_storage(), start // dtype.itemsize, shape)
    return tensors


def shared(plan: Plan) -> Any:
    storage = torch.UntypedStorage._new_shared(prod(plan.shape) * plan.dtype.itemsize)
    return torch.empty(0, dtype=plan.dtype, device="cpu").set_(storage, 0, plan.shape)


def _pinned(plan: Plan) -> Any:
    return torch.empty(plan.shape, dtype=plan.dtype, device=_CPU, pin_memory=True)


def _holds(block: Block, columns: Mapping[str, Any]) -> bool:
    """Whether the block's tensors are still these columns. Users may replace or reshape any."""
    address = block.memory.data_ptr()
    for name, dtype, shape, start in block.plan.slots:
        column: Any = columns.get(name)
        if not (
            type(column) is torch.Tensor
            and column.layout is torch.strided
            and column.data_ptr() == address + start
            and column.dtype is dtype
            and column.shape == shape
            and column.is_contiguous()
            and not column.requires_grad
        ):
            return False
    return True


def _apply(columns: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a method on whatever has it, inside dicts and lists too."""
    if callable(getattr(columns, method, None)):
        return getattr(columns, method)(*args, **kwargs)
    if type(columns) is dict:
        return {name: _apply(item, method, *args, **kwargs) for name, item in columns.items()}
    if type(columns) in (list, tuple):
        return type(columns)(_apply(item, method, *args, **kwargs) for item in columns)
    return columns


def pin(columns: Mapping[str, Any]) -> tuple[dict[str, Any], Block | None]:
    tensors = plain_tensors(columns)
    block = pack(tensors, _pinned) if tensors else None
    pinned = views(*block) if block else {}
    others = {name: _apply(columns[name], "pin_memory") for name in columns if name not in pinned}
    return {**columns, **pinned, **others}, block


def move(
    columns: Mapping[str, Any], block: Block | None, device: Any, non_blocking: bool
) -> dict[str, Any]:
    """The columns on `device`. `block` is the pinned one that they were put in, if any."""
    if isinstance(device, torch.dtype):
        warnings.warn("Batch.to takes a device; the dtypes stay as they are", stacklevel=3)
        return {}
    moved = {}
    if (cuda := _cuda(device)) is not None:
        if block is None or not _holds(block, columns):
            tensors = plain_tensors(columns)
            block = pack(tensors, _pinned) if tensors else None
        if block is not None:
            # torch's allocator keeps the pinned block from reuse until this copy has run.
            moved = views(block.memory.to(cuda, non_blocking=non_blocking), block.plan)
    if len(moved) < len(columns):
        for name, column in columns.items():
            if name not in moved:
                moved[name] = _apply(column, "to", device=device, non_blocking=non_blocking)
    return moved


@lru_cache(maxsize=64)
def _cuda(device: Any) -> Any:
    parsed = torch.device(device)
    return parsed if parsed.type == "cuda" else None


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
