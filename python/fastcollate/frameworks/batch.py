"""What every collator returns."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fastcollate.base.protocols import Column
from fastcollate.frameworks.conversion import converted

if TYPE_CHECKING:
    from fastcollate.frameworks.torch_block import Device


@cache
def _torch_block() -> ModuleType:
    return import_module("fastcollate.frameworks.torch_block")


class Batch(dict[str, Column]):
    """A dict of columns that also has the conveniences of transformers' `BatchEncoding`.

    >>> batch = Batch({"input_ids": [[7, 8], [9, 0]]})
    >>> batch.input_ids
    [[7, 8], [9, 0]]
    >>> batch[:1]
    {'input_ids': [[7, 8]]}
    """

    @property
    def data(self) -> Batch:
        """The batch itself, not a plain dict, which would lose the fast transfers of a `Batch`."""
        return self

    @data.setter
    def data(self, columns: Mapping[str, Column]) -> None:
        columns = dict(columns)
        self.clear()
        self.update(columns)

    def __getattr__(self, name: str) -> Column:
        if name in self:
            return self[name]
        raise AttributeError(f"the batch has no column or attribute {name!r}")

    def __getitem__(self, key: str | slice) -> Column:
        if isinstance(key, slice):
            return {name: column[key] for name, column in self.items()}
        return super().__getitem__(key)

    def copy(self) -> Batch:
        return type(self)(self)

    __copy__ = copy

    def __or__(self, other: Mapping[str, Column]) -> Batch:  # type: ignore[override]
        return type(self)({**self, **other}) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: Mapping[str, Column]) -> Batch:  # type: ignore[override]
        return type(self)({**other, **self}) if isinstance(other, Mapping) else NotImplemented

    def convert_to_tensors(
        self, tensor_type: str | None = None, prepend_batch_axis: bool = False
    ) -> Batch:
        """Makes the columns tensors of `"pt"`, `"np"`, `"tf"` or `"jax"`, and returns the batch.

        >>> Batch({"input_ids": [7, 8]}).convert_to_tensors("np", prepend_batch_axis=True)
        {'input_ids': array([[7, 8]])}
        """
        if tensor_type is not None:
            self.update(converted(self, tensor_type, prepend_batch_axis))
        return self

    def to(self, device: Device, *, non_blocking: bool = False) -> Batch:
        """Moves the torch tensors to `device` in place, and returns the batch.

        With `non_blocking`, all tensors of one dtype go to a CUDA device in one pinned block.
        """
        blocks = self.__dict__.pop("_blocks", ())
        self.update(_torch_block().move(self, blocks, device, non_blocking))
        return self

    def pin_memory(self) -> Batch:
        """A batch whose torch tensors lie in pinned memory, in one block for each dtype."""
        columns, blocks = _torch_block().pin(self, vars(self).get("_blocks", ()))
        pinned = type(self)(columns)
        vars(pinned).update(vars(self), _blocks=blocks)
        return pinned

    def _attributes(self) -> dict[str, Any] | None:
        """What users have set on the batch besides its columns."""
        return {name: value for name, value in vars(self).items() if name != "_blocks"} or None

    def __reduce__(self) -> tuple[Any, ...]:
        columns = _torch_block().separate(self) if sys.modules.get("torch") else dict(self)
        return type(self), (columns,), self._attributes()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
