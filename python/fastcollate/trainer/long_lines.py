"""Warns of packs so long that their attention costs more than the padding that they save."""

from __future__ import annotations

import warnings

import numpy as np
from numpy.typing import NDArray
from transformers import Trainer

from fastcollate.compaction.anatomy import Anatomy

# Within this, the cost model can't tell.
_MARGIN = 1.15


def warn_if_slower(trainer: Trainer, lengths: NDArray[np.int64], width: int) -> None:
    """`lengths` are the rows', and `width` is that of a line of packs."""
    stacks = Anatomy.of(trainer.model).stacks
    if not stacks or not lengths.any():
        return
    price, size = stacks[0].prices.time, trainer.args.per_device_train_batch_size
    sample = np.random.default_rng(0).choice(lengths, (256, size))
    widths = sample.max(1).astype(float)
    # For each token. Packs may save calls of the model too, but so would a larger batch size.
    padded = (size * widths * (price.token + price.pair * widths)).sum() / max(sample.sum(), 1)
    packed = price.token + price.pair * width
    if packed > _MARGIN * padded:
        warnings.warn(
            f"without flash attention, every token of a line of {width} attends to all of it, so "
            f"these packs will train about {packed / padded:.1f} times slower than padded batches; "
            f"pack to {lengths.max()} or a little more, or pass compact=True in "
            "place of pack",
            stacklevel=5,
        )
