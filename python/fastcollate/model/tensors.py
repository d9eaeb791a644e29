"""Finds the tensors in arguments and outputs, reads them from the device, and compares them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the containers, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(change, item) for item in value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(change, item)
        return changed
    return value


class HostCopies:
    """Tensors as NumPy arrays. A read makes the host wait for the device, so one takes many."""

    def __init__(self) -> None:
        # By id. Each entry keeps its tensor alive, and so its id unique.
        self._arrays: dict[int, tuple[Tensor, NDArray[Any]]] = {}

    def read(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in {id(one): one for one in tensors}.values():
            if id(tensor) not in self._arrays:
                dtype = torch.float32 if tensor.is_floating_point() else torch.int64
                groups.setdefault((tensor.device, dtype), []).append(tensor)
        for (_, dtype), group in groups.items():
            values = to_host(torch.cat([tensor.detach().flatten().to(dtype) for tensor in group]))
            ends = np.cumsum([tensor.numel() for tensor in group])
            for tensor, array in zip(group, np.split(values, ends[:-1]), strict=True):
                self._arrays[id(tensor)] = tensor, array.reshape(tensor.shape)

    def __getitem__(self, tensor: Tensor) -> NDArray[Any]:
        self.read([tensor])
        return self._arrays[id(tensor)][1]


def to_host(tensor: Tensor) -> NDArray[Any]:
    array: NDArray[Any] = tensor.cpu().numpy()
    return array


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product of this tensor is computed."""
    kind = tensor.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def rounding_error(tensor: Tensor) -> float:
    """The relative error of one rounding in a matrix product of this tensor."""
    dtype = compute_dtype(tensor)
    if dtype.itemsize < 4:
        return float(torch.finfo(dtype).eps / 2)
    # A GPU may multiply float32 as TF32. Otherwise the error is that of long sums in float32.
    return 2**-18 if tensor.is_cpu else 2**-11


def relative_difference(found: Tensor, expected: Tensor) -> float:
    """The largest over the vectors along the last axis. NaN and another shape are infinite."""
    if found.shape != expected.shape:
        return float("inf")
    if not found.numel():
        return 0.0
    found, expected = torch.atleast_1d(found.detach().float(), expected.detach().float())
    errors = torch.where(found == expected, 0.0, found - expected).norm(dim=-1)
    norms = expected.nan_to_num(posinf=0.0, neginf=0.0).norm(dim=-1)
    # A vector that is much shorter than the others is mostly their rounding noise.
    ratios = errors / norms.clamp(min=float(norms.mean()) / 4 + 1e-30)
    return float(ratios.nan_to_num(nan=float("inf"), posinf=float("inf")).max())
