"""A loader's batches as a `tf.data.Dataset`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from fastcollate.base.errors import RowError
from fastcollate.base.module_names import is_ours
from fastcollate.base.protocols import Array, CollateFn, Column
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.data.loader.delivery import Delivery
from fastcollate.data.loader.settings import Settings


def dataset_of(delivery: Delivery) -> tf.data.Dataset:
    spec, settings = delivery.spec, delivery.settings
    collate = _without_torch(delivery.collator)
    # One batch gives the columns, their types and their numbers of axes.
    if (sample := delivery.preview(collate)) is None:
        raise ValueError("the loader has no batch to take a signature from; give it more rows")
    arrays = _arrays(sample)
    signature = {
        name: tf.TensorSpec(_shape(name, array, spec, settings), _dtype(array), name)
        for name, array in arrays.items()
    }

    def generate() -> Iterator[dict[str, Array]]:
        for batch in delivery.batches(collate, None):
            yield _conforming(_arrays(batch), arrays)

    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    if (steps := delivery.steps()) is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(steps))


def _without_torch(collator: CollateFn) -> CollateFn:
    # A user's subclass is left alone, since all its work may be in `torch_call`.
    if is_ours(collator) and getattr(collator, "return_tensors", "pt") == "pt":
        return functools.partial(collator, return_tensors="tf")
    return collator


def _arrays(batch: object) -> dict[str, Array]:
    if not isinstance(batch, Mapping):
        raise ValueError(f"to_tf_dataset needs batches that are dicts, not {type(batch).__name__}")
    return {name: _array(name, column) for name, column in batch.items() if column is not None}


def _array(name: str, column: Column) -> Array:
    if isinstance(column, list) and all(isinstance(cell, str | bytes) for cell in column):
        # NumPy's own strings would lose their trailing NULs.
        return np.array(column, object)
    try:
        array = np.asarray(column)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise RowError(
            "neither an array of numbers nor a string for each row, so no tensor can hold it; "
            "remove it from the data",
            None,
            name,
        )
    return array


def _dtype(array: Array) -> tf.DType:
    return tf.string if array.dtype == object else tf.as_dtype(array.dtype)


def _shape(name: str, array: Array, spec: CollatorSpec, settings: Settings) -> list[int | None]:
    """The column's static shape. An axis is `None` unless the settings fix its size.

    Sizes are not taken from batches alone, since batches may agree by chance.
    """
    shape: list[int | None] = [None] * array.ndim
    if array.ndim == 0 or settings.pack is not None or spec.layout == "packed":
        return shape
    is_by_count = settings.max_tokens is None
    if is_by_count and settings.drop_last and len(array) == settings.batch_size:
        shape[0] = len(array)
    is_padded = name in (spec.ids, "attention_mask", "token_type_ids")
    if spec.layout == "stacked" and is_by_count and len(array) > 1:
        shape[1:] = array.shape[1:]
    elif is_padded and array.ndim > 1 and array.shape[-1] == _fixed_width(spec):
        shape[-1] = array.shape[-1]
    return shape


def _fixed_width(spec: CollatorSpec) -> int | None:
    pads, fixed, buckets, multiple = spec.width
    choices = {-(-width // multiple) * multiple for width in buckets or [fixed or 0] if width}
    return choices.pop() if pads and len(choices) == 1 else None


def _conforming(arrays: dict[str, Array], model: dict[str, Array]) -> dict[str, Array]:
    """Checks `arrays` against the first batch, since TensorFlow would silently cast 0.5 to 0."""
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
            raise RowError(
                f"{array.dtype} in one batch, but {dtype} in the first; give it one type in every "
                "row",
                None,
                name,
            )
    return arrays
