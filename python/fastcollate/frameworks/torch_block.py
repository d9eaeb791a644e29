"""Lays a batch's tensors out in one block for each dtype, so that one transfer moves many.

`torch.save` refuses a storage that holds several dtypes. It would accept slices of one storage, but
CUDA's allocators don't track a slice, and would reuse its memory during a copy.
"""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple, TypeAlias

import torch

from fastcollate.base.protocols import Column, Columns

Device: TypeAlias = torch.device | str | int

ALIGNMENT = 64
_CPU = torch.device("cpu")

# The types that NumPy has too. Tensors of any other are left to torch.
_PLAIN_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN_DTYPES |= {torch.float16, torch.float32, torch.float64}


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # In elements.
    start: int


class Plan(NamedTuple):
    """Where tensors lie in a block.

    Making a tensor costs a third as much as a small copy to the GPU. So the block has the width of
    the first columns, and one call splits off all the leading columns of that shape.
    """

    slots: tuple[Slot, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    # How many leading slots that split produces, and the number of rows in each piece of it.
    alike: int
    parts: tuple[int, ...]


class Block(NamedTuple):
    memory: torch.Tensor
    plan: Plan


def plain_tensors(columns: Mapping[str, Column]) -> dict[str, torch.Tensor]:
    """The columns that are dense CPU tensors with no gradient, so copying their bytes is enough."""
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
def _plan(dtype: torch.dtype, columns: tuple[tuple[str, tuple[int, ...]], ...]) -> Plan:
    slots, size, step = [], 0, ALIGNMENT // dtype.itemsize
    for name, shape in columns:
        slots.append(Slot(name, tuple(shape), size))
        size += -(-prod(shape) // step) * step
    shape = slots[0].shape
    if prod(shape) % step:
        return Plan(tuple(slots), dtype, (size,), 0, ())
    alike = len(list(takewhile(lambda slot: slot.shape == shape, slots)))
    rows = -(-size // prod(shape[1:]))
    rest = rows - alike * shape[0]
    return Plan(
        tuple(slots), dtype, (rows, *shape[1:]), alike, (shape[0],) * alike + (rest,) * (rest > 0)
    )


def pack(
    tensors: Mapping[str, torch.Tensor], allocate: Callable[[Plan], torch.Tensor]
) -> list[Block]:
    """Copies `plain_tensors` into new blocks."""
    shapes: dict[torch.dtype, list[tuple[str, tuple[int, ...]]]] = {}
    for name, tensor in tensors.items():
        shapes.setdefault(tensor.dtype, []).append((name, tensor.shape))
    blocks = []
    for dtype, columns in shapes.items():
        plan = _plan(dtype, tuple(columns))
        memory = allocate(plan)
        address = memory.data_ptr()
        for name, _, start in plan.slots:
            # Sound because the plan was made for these sizes. torch's copy would need a tensor for
            # each slot, and would wake its thread pool.
            source = tensors[name].contiguous()
            ctypes.memmove(address + start * dtype.itemsize, source.data_ptr(), source.nbytes)
        blocks.append(Block(memory, plan))
    return blocks


def views(blocks: Iterable[Block]) -> dict[str, torch.Tensor]:
    """A tensor for each slot.

    Ordinary slices would share one version counter, so that editing one column in place would
    break `backward()` through another. `unsafe_split_with_sizes` and `.data` give each its own.
    """
    tensors: dict[str, torch.Tensor] = {}
    for memory, plan in blocks:
        parts = memory.unsafe_split_with_sizes(plan.parts) if plan.alike else ()
        tensors |= {plan.slots[at].name: parts[at] for at in range(plan.alike)}
        for name, shape, start in plan.slots[plan.alike :]:
            tensors[name] = memory.data.set_(memory.untyped_storage(), start, shape)
    return tensors


def shared(plan: Plan) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared(prod(plan.shape) * plan.dtype.itemsize)
    return torch.empty(0, dtype=plan.dtype, device="cpu").set_(storage, 0, plan.shape)


def _pinned(plan: Plan) -> torch.Tensor:
    return torch.empty(plan.shape, dtype=plan.dtype, device=_CPU, pin_memory=True)


def _holds(block: Block, columns: Mapping[str, Column]) -> bool:
    """Whether the block's tensors are still these columns. Users may replace or reshape any."""
    address, dtype = block.memory.data_ptr(), block.plan.dtype
    for name, shape, start in block.plan.slots:
        column: Column = columns.get(name)
        if not (
            type(column) is torch.Tensor
            and column.layout is torch.strided
            and column.data_ptr() == address + start * dtype.itemsize
            and column.dtype is dtype
            and column.shape == shape
            and column.is_contiguous()
            and not column.requires_grad
        ):
            return False
    return True


def _pin_rest(columns: Mapping[str, Column], blocks: list[Block]) -> list[Block]:
    """Returns `blocks`, plus new pinned blocks for the remaining tensors that are not pinned.

    Before torch 2.11, a DataLoader pins a batch tensor by tensor, and so in no block of ours.
    """
    held = {slot.name for block in blocks for slot in block.plan.slots}
    rest = plain_tensors({name: column for name, column in columns.items() if name not in held})
    return blocks + pack({name: one for name, one in rest.items() if not one.is_pinned()}, _pinned)


def _apply(columns: Column, method: str, *args: Any, **kwargs: Any) -> Column:
    """Calls a method on whatever has it, inside dicts and lists too."""
    if callable(getattr(columns, method, None)):
        return getattr(columns, method)(*args, **kwargs)
    if type(columns) is dict:
        return {name: _apply(item, method, *args, **kwargs) for name, item in columns.items()}
    if type(columns) in (list, tuple):
        return type(columns)(_apply(item, method, *args, **kwargs) for item in columns)
    return columns


def pin(columns: Mapping[str, Column], blocks: Iterable[Block]) -> tuple[Columns, list[Block]]:
    """The columns in pinned memory, and their blocks. `blocks` are from an earlier call."""
    blocks = _pin_rest(columns, [block for block in blocks if _holds(block, columns)])
    pinned = views(blocks)
    others = {name: _apply(columns[name], "pin_memory") for name in columns if name not in pinned}
    return {**columns, **pinned, **others}, blocks


def move(
    columns: Mapping[str, Column], blocks: Iterable[Block], device: Device, non_blocking: bool
) -> Columns:
    """Returns the columns on `device`. `blocks` are the pinned blocks that `pin` returned."""
    if isinstance(device, torch.dtype):
        warnings.warn("Batch.to takes a device; the dtypes stay as they are", stacklevel=3)
        return {}
    moved = {}
    if (cuda := _cuda(device)) is not None:
        blocks = [block for block in blocks if _holds(block, columns)]
        # Only a copy that the host does not wait for needs pinned memory.
        if non_blocking:
            blocks = _pin_rest(columns, blocks)
        # torch's allocator keeps a pinned block from reuse until its copy has run.
        moved = views(
            Block(memory.to(cuda, non_blocking=non_blocking), plan) for memory, plan in blocks
        )
    for name, column in columns.items():
        if name not in moved:
            moved[name] = _apply(column, "to", device=device, non_blocking=non_blocking)
    return moved


@lru_cache(maxsize=64)
def _cuda(device: Device) -> torch.device | None:
    parsed = torch.device(device)
    return parsed if parsed.type == "cuda" else None


def separate(columns: Mapping[str, Column]) -> Columns:
    """Copies tensors out of their block, or pickle would store the whole block with each one."""

    def is_in_block(column: Column) -> bool:
        is_dense = type(column) is torch.Tensor and column.layout is torch.strided
        return is_dense and column.is_leaf and column.untyped_storage().nbytes() > column.nbytes

    return {
        name: column.detach().clone().requires_grad_(column.requires_grad)
        if is_in_block(column)
        else column
        for name, column in columns.items()
    }
