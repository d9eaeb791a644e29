"""What every collator returns."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any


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
        from fastcollate.frameworks.torch_block import move

        self.update(move(self, device, non_blocking))
        return self

    def pin_memory(self) -> Batch:
        """A batch whose torch tensors lie in one block of pinned memory."""
        from fastcollate.frameworks.torch_block import pin

        return type(self)(pin(self))

    def __reduce__(self) -> tuple[Any, ...]:
        columns = dict(self)
        if "fastcollate.frameworks.torch_block" in sys.modules:
            from fastcollate.frameworks.torch_block import separate

            columns = separate(columns)
        return type(self), (columns,), vars(self) or None

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)


def _send(batch: Batch) -> tuple[Any, ...]:
    from fastcollate.workers import receive, send

    return receive, send(batch), vars(batch) or None


# Used between processes only. Files get the plain form above, which holds no shared memory.
ForkingPickler.register(Batch, _send)
