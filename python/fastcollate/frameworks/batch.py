"""What every collator returns."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any


@cache
def _torch_block() -> Any:
    return import_module("fastcollate.frameworks.torch_block")


class Batch(dict[str, Any]):
    """A dict of columns that also has the conveniences of transformers' `BatchEncoding`.

    >>> batch = Batch({"input_ids": [[7, 8], [9, 0]]})
    >>> batch.input_ids
    [[7, 8], [9, 0]]
    >>> batch[:1]
    {'input_ids': [[7, 8]]}
    """

    @property
    def data(self) -> Batch:
        """The batch itself, which unlike a plain dict keeps the cheap transfers."""
        return self

    @data.setter
    def data(self, columns: Mapping[str, Any]) -> None:
        columns = dict(columns)
        self.clear()
        self.update(columns)

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"the batch has no column or attribute {name!r}")

    def __getitem__(self, key: str | slice) -> Any:
        if isinstance(key, slice):
            return {name: column[key] for name, column in self.items()}
        return super().__getitem__(key)

    def copy(self) -> Batch:
        return type(self)(self)

    __copy__ = copy

    def to(self, device: Any, *, non_blocking: bool = False) -> Batch:
        """Moves the torch tensors to `device` in place, and returns the batch.

        For a CUDA device all of them travel in one pinned block, on the current stream.
        """
        block = self.__dict__.pop("_block", None)
        self.update(_torch_block().move(self, block, device, non_blocking))
        return self

    def pin_memory(self) -> Batch:
        """A batch whose torch tensors lie in one block of pinned memory."""
        columns, block = _torch_block().pin(self)
        pinned = type(self)(columns)
        vars(pinned).update(vars(self), _block=block)
        return pinned

    def _attributes(self) -> dict[str, Any] | None:
        """What users have set on the batch besides its columns."""
        return {name: value for name, value in vars(self).items() if name != "_block"} or None

    def __reduce__(self) -> tuple[Any, ...]:
        columns = _torch_block().separate(self) if sys.modules.get("torch") else dict(self)
        return type(self), (columns,), self._attributes()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
