"""Copies batches to a torch device. On CUDA the copy runs beside the current step."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

from fastcollate.base.protocols import Column
from fastcollate.frameworks.batch import Batch


class Mover:
    def __init__(self, device: str | int | torch.device) -> None:
        try:
            self.device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device is {device!r}, which torch does not know: {error}") from error
        self.overlaps: bool = self.device.type == "cuda"
        if self.overlaps:
            if (self.device.index or 0) >= (found := torch.cuda.device_count()):
                raise ValueError(
                    f"device is {device!r}, but torch sees {found} CUDA devices; pass another"
                )
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self.device)

    def start(self, batch: Any) -> tuple[Any, torch.cuda.Event | None]:
        """The batch on the device, and the event that marks the end of its copy."""
        if any(isinstance(leaf, np.ndarray) for leaf in _leaves(batch)):
            raise ValueError(
                "device moves torch tensors, but the collator made NumPy arrays; give it "
                "return_tensors='pt'"
            )
        if not self.overlaps:
            return self._move(batch), None
        if any(getattr(leaf, "is_cuda", False) for leaf in _leaves(batch)):
            # The collator's own kernels are on the current stream, so the copy must follow there.
            return self._move(batch), None
        with torch.cuda.stream(self._stream):
            return self._move(batch), self._stream.record_event()

    def finish(self, batch: Any, copied: torch.cuda.Event | None) -> Any:
        """Makes the current stream, not the host, wait for the copy."""
        if copied is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(copied)
            for leaf in _leaves(batch):
                # Otherwise the allocator could reuse the memory for the next copy while a step
                # reads it.
                if getattr(leaf, "is_cuda", False):
                    leaf.record_stream(stream)
        return batch

    def _move(self, batch: Any) -> Any:
        moved = _moved(batch, self.device, self.overlaps)
        for leaf in _leaves(moved):
            if isinstance(leaf, torch.Tensor) and leaf.device.type != self.device.type:
                raise ValueError(
                    f"a tensor in the collator's {type(batch).__name__} can't be moved to "
                    f"{self.device}; return dicts, lists and tuples, or objects with a `to` method"
                )
        return moved


def _moved(batch: Any, device: torch.device, non_blocking: bool) -> Any:
    if isinstance(batch, MutableMapping):
        # A copy, since a collator may hand back one of the data's own rows.
        moved = copy.copy(batch)
        if isinstance(batch, Batch):
            vars(moved).update(batch._attributes() or {})
        moved.update(Batch(batch).to(device, non_blocking=non_blocking))
        return moved
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(_moved(part, device, non_blocking) for part in batch))
    return Batch(whole=batch).to(device, non_blocking=non_blocking)["whole"]


def _leaves(value: object) -> Iterator[Column]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif not isinstance(value, torch.Tensor) and (hasattr(value, "to") or is_dataclass(value)):
        yield from _leaves(getattr(value, "__dict__", {}))
    else:
        yield value
