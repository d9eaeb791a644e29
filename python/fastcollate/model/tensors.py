"""Finds the tensors in arguments and outputs, and moves them between host and device."""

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
    """Caches NumPy copies of tensors. A transfer waits for the device, so `read` takes many."""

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
