"""Random orders that are the same under every version of NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def permutation(size: int, seed: int, epoch: int, *purpose: int) -> NDArray[np.int64]:
    """A random permutation of `range(size)`, made by sorting random keys.

    NumPy promises that a bit generator's raw stream never changes, but not `Generator.permutation`.
    Each key ends in its own number, so there are no ties for a sorting algorithm to settle.
    """
    # Fixed-size words, since otherwise a large seed could equal a small seed followed by an epoch.
    words = [*divmod(seed, 2**32), *divmod(epoch, 2**32), *purpose]
    keys = np.random.PCG64(np.random.SeedSequence(words)).random_raw(size)
    number_bits = np.uint64((1 << size.bit_length()) - 1)
    keys &= ~number_bits
    keys |= np.arange(size, dtype=np.uint64)
    keys.sort()
    keys &= number_bits
    return keys.view(np.int64)
