"""Seeds a batch's random numbers without counting earlier batches."""

from __future__ import annotations

import hashlib
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastcollate.base.protocols import CollateFn, Rows

# The generator's key, and the batch's number, or `None` to let each row's tokens decide.
Draws = tuple[int, int, int | None]

_scratch = threading.local()


@dataclass(slots=True)
class BatchSeed:
    """The batch's place in the run of a `Loader` or a trainer, which seeds its random numbers.

    The random numbers don't depend on earlier batches, so a resumed run need not count those.
    """

    seed: int
    epoch: int
    batch: int
    # A collator may draw more than once for a batch.
    draws: int = 0

    def draw(self, seed: int | None, per_example: bool) -> Draws:
        if seed is not None and per_example:
            return (*key_of(seed, self.epoch), None)
        self.draws += 1
        own = () if seed is None else (seed,)
        return (*key_of(*own, self.seed, self.epoch, self.batch), self.draws - 1)

    def collate(self, collator: CollateFn, rows: Rows) -> Any:
        """Calls `collator`. Every fastcollate collator that runs inside it uses this seed."""
        token = current_batch_seed.set(self)
        try:
            return collator(rows)
        finally:
            current_batch_seed.reset(token)


current_batch_seed: ContextVar[BatchSeed | None] = ContextVar("current_batch_seed", default=None)


def key_of(*parts: object) -> tuple[int, int]:
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=16).digest()
    return int.from_bytes(digest[:8], "little"), int.from_bytes(digest[8:], "little")


def global_draw(framework: str) -> int:
    """One number from the generator that `transformers.set_seed` seeds."""
    if framework != "pt":
        return int(np.random.random() * 2**53)
    # Making a tensor and reading it back would take twice as long as the draw.
    if not hasattr(_scratch, "tensor"):
        import torch

        _scratch.array = np.zeros((), np.int64)
        with torch.inference_mode(False):
            _scratch.tensor = torch.from_numpy(_scratch.array)
    _scratch.tensor.random_()
    return int(_scratch.array)
