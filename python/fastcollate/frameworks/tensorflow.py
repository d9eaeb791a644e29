"""TensorFlow's view of an array. `tf.convert_to_tensor` would copy it."""

from __future__ import annotations

import tensorflow as tf

from fastcollate.base.protocols import Array, Column


def wrap(array: Array) -> Column:
    # TensorFlow aborts the process on memory that is not aligned, and an array that we did not
    # write (a stack of complex numbers) may not be.
    if array.size == 0 or type(array.base).__module__ != "fastcollate._native":
        return tf.convert_to_tensor(array)
    # DLPack always gives a tensor on the first CPU. `identity` moves it to the device that
    # TensorFlow would choose, and on the same device shares its memory.
    return tf.identity(tf.experimental.dlpack.from_dlpack(array.__dlpack__()))
