"""A loader's batches as a `tf.data.Dataset`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from fastcollate.loader import widths
from fastcollate.loader.delivery import Collate, Delivery
from fastcollate.loader.settings import Settings


def dataset_of(delivery: Delivery) -> Any:
    collator, settings = delivery.collator, delivery.settings
    collate = _without_torch(collator)
    # One batch gives the columns, their types and their numbers of axes.
    if (sample := delivery.preview(collate)) is None:
        raise ValueError("the loader has no batch to take a signature from; give it more rows")
    arrays = _arrays(sample)
    signature = {
        name: tf.TensorSpec(_shape(name, array, collator, settings), _dtype(array), name)
        for name, array in arrays.items()
    }

    def generate() -> Iterator[dict[str, NDArray[Any]]]:
        for batch in delivery.batches(collate, None):
            yield _conforming(_arrays(batch), arrays)

    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    if (steps := delivery.steps()) is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(steps))


def _without_torch(collator: Collate) -> Collate:
    # Not a subclass, whose work may all be in `torch_call`.
    is_ours = getattr(collator, "__module__", "").startswith("fastcollate.")
    if is_ours and getattr(collator, "return_tensors", "pt") == "pt":
        return functools.partial(collator, return_tensors="tf")
    return collator


def _arrays(batch: Any) -> dict[str, NDArray[Any]]:
    if not isinstance(batch, Mapping):
        raise ValueError(f"to_tf_dataset needs batches that are dicts, not {type(batch).__name__}")
    return {name: _array(name, column) for name, column in batch.items() if column is not None}


def _array(name: str, column: Any) -> NDArray[Any]:
    if isinstance(column, list) and all(isinstance(cell, str | bytes) for cell in column):
        # NumPy's own strings would lose their trailing NULs.
        return np.array(column, object)
    try:
        array = np.asarray(column)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"column {name!r} is neither an array of numbers nor a string for each row, so no "
            "tensor can hold it; remove it from the data"
        )
    return array


def _dtype(array: NDArray[Any]) -> Any:
    return tf.string if array.dtype == object else tf.as_dtype(array.dtype)


def _shape(name: str, array: NDArray[Any], collator: Any, settings: Settings) -> list[int | None]:
    """A size is given only where the settings fix it: batches that agree may do so by chance."""
    shape: list[int | None] = [None] * array.ndim
    if array.ndim == 0 or settings.pack is not None or widths.flattens(collator):
        return shape
    is_by_count = settings.max_tokens is None
    if is_by_count and settings.drop_last and len(array) == settings.batch_size:
        shape[0] = len(array)
    is_padded = name in (widths.main_column(collator), "attention_mask", "token_type_ids")
    if widths.stacks(collator) and is_by_count and len(array) > 1:
        shape[1:] = array.shape[1:]
    elif is_padded and array.ndim > 1 and array.shape[-1] == widths.fixed_width(collator):
        shape[-1] = array.shape[-1]
    return shape


def _conforming(
    arrays: dict[str, NDArray[Any]], model: dict[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """TensorFlow would cast 0.5 to 0 to fit the signature."""
    if arrays.keys() != model.keys():
        raise ValueError(
            f"a batch has the columns {list(arrays)}, but the first had {list(model)}; give every "
            "row the same"
        )
    for name, array in arrays.items():
        dtype = model[name].dtype
        if array.dtype != dtype and not (
            object not in (array.dtype, dtype) and np.array_equal(array.astype(dtype), array)
        ):
            raise ValueError(
                f"column {name!r} is {array.dtype} in one batch, but was {dtype} in the first; "
                "give it one type in every row"
            )
    return arrays
