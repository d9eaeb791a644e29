"""What all collators share: the choice of framework."""

from __future__ import annotations

from typing import Any

from fastcollate import frameworks
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Columns, Framework, Rows
from fastcollate.collators.inputs.arrow_rows import ArrowRows
from fastcollate.collators.shared.reporter import Reporter
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.frameworks import deliver
from fastcollate.frameworks.batch import Batch

_CALLS = {"pt": "torch_call", "np": "numpy_call", "tf": "tf_call", "jax": "jax_call"}


class DataCollatorMixin:
    """Sends a call to `torch_call`, `numpy_call`, `tf_call` or `jax_call`, by `return_tensors`.

    >>> class Count(DataCollatorMixin):
    ...     return_tensors = "np"
    ...     def numpy_call(self, features):
    ...         return {"rows": len(features)}
    >>> Count()([{}, {}])
    {'rows': 2}
    """

    return_tensors: Any

    def __call__(self, features: Rows, return_tensors: str | None = None) -> Any:
        chosen = self.return_tensors if return_tensors is None else return_tensors
        if chosen == "pt":
            return self.torch_call(features)  # type: ignore[attr-defined]
        if chosen == "np":
            return self.numpy_call(features)  # type: ignore[attr-defined]
        return self._call_for(chosen, features)

    def _call_for(self, return_tensors: Any, features: Rows) -> Any:
        return getattr(self, _CALLS[frameworks.name_of(return_tensors)])(features)


class Collator(DataCollatorMixin, Reporter):
    """Serves every framework from one `_columns`.

    It has no `__init__` or `__post_init__`, since users' dataclasses replace both. Private
    methods avoid names such as `_pad` and `_collate`, which users give to helpers of their own.
    """

    # Whether rows that are bare tensors on an accelerator give a batch on that device, as they do
    # in transformers' language-modelling collators.
    _follows_device = False

    def torch_call(self, features: Rows) -> Batch:
        """The batch as torch tensors. Overriding this does not affect the other frameworks."""
        return self._finished_batch(features, "pt")

    def numpy_call(self, features: Rows) -> Batch:
        """The batch as NumPy arrays."""
        return self._finished_batch(features, "np")

    def tf_call(self, features: Rows) -> Batch:
        """The batch as TensorFlow tensors."""
        return self._finished_batch(features, "tf")

    def jax_call(self, features: Rows) -> Batch:
        """The batch as JAX arrays."""
        return self._finished_batch(features, "jax")

    def _finished_batch(self, rows: Rows, framework: Framework) -> Batch:
        try:
            batch = deliver(self._columns(rows, framework), framework)
        except RowError as error:
            if isinstance(rows, ArrowRows):
                rows.locate(error)
            raise
        if self._follows_device and framework == "pt":
            _move_to_device_of(rows, batch)
        return batch

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        """The batch as NumPy arrays in the framework's dtypes."""
        raise NotImplementedError

    def _collator_spec(self) -> CollatorSpec:
        """What `Loader` and `attach` must know to plan this collator's batches."""
        raise NotImplementedError


def _move_to_device_of(rows: Any, batch: Batch) -> None:
    is_indexed = type(rows) in (list, tuple) or hasattr(rows, "is_cpu")
    if is_indexed and type(first := rows[0]) is not dict and not getattr(first, "is_cpu", True):
        batch.to(first.device)


def move_last(columns: Columns, name: str, new_name: str | None = None) -> None:
    """Makes a column the last one, if there is one of that name."""
    if name in columns:
        columns[new_name or name] = columns.pop(name)
