"""A loader's arguments, checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastcollate.base.arguments import bounded
from fastcollate.base.ranks import distributed_if_initialized


@dataclass(frozen=True)
class Settings:
    """Everything that decides the batches, besides the data. It is equal on all ranks."""

    batch_size: int | None
    max_tokens: int | None
    pack: int | None
    shuffle: bool
    seed: int
    world_size: int
    drop_last: bool
    balance: bool = False
    repack: bool = False

    def __post_init__(self) -> None:
        if self.balance and self.max_tokens is None and self.pack is None:
            raise ValueError("balance goes by the rows' lengths, so it needs max_tokens or pack")
        if self.repack and (self.pack is None or not self.shuffle):
            raise ValueError(
                "repack gives each epoch other packs, so it needs pack and shuffle=True"
            )


class StepsAtWorldSize(NamedTuple):
    """The steps of the current epoch that were taken at one world size, before the run resumed."""

    world_size: int
    drop_last: bool
    steps: int

    def apply_to(self, settings: Settings) -> Settings:
        """`settings`, with the world size and `drop_last` that these steps were taken with."""
        return replace(settings, world_size=self.world_size, drop_last=self.drop_last)


def count_steps(earlier: Sequence[StepsAtWorldSize]) -> int:
    return sum(one.steps for one in earlier)


def count_batches(earlier: Sequence[StepsAtWorldSize]) -> int:
    """The batches taken by all ranks together: each step is one batch on every rank."""
    return sum(one.steps * one.world_size for one in earlier)


def limits(
    batch_size: int | None, max_tokens: int | None, pack: int | None
) -> tuple[int | None, int | None, int | None]:
    if batch_size is None and max_tokens is None and pack is None:
        raise ValueError("say how large a batch is: pass batch_size, max_tokens or pack")
    if max_tokens is not None and pack is not None:
        raise ValueError(
            "max_tokens pads rows and pack joins them, so pass one; for several packs in a batch, "
            "pass pack and batch_size"
        )
    return (
        None if batch_size is None else bounded("batch_size", batch_size, 1),
        None if max_tokens is None else bounded("max_tokens", max_tokens, 1),
        None if pack is None else bounded("pack", pack, 1, bits=31),
    )


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Checks the rank and the world size. Each defaults to torch.distributed's."""
    if distributed := distributed_if_initialized():
        world_size = distributed.get_world_size() if world_size is None else world_size
        if rank is None and world_size != 1:
            rank = distributed.get_rank()
    size = 1 if world_size is None else bounded("world_size", world_size, 1, bits=31)
    if rank is None and size > 1:
        raise ValueError(
            f"world_size is {size}, but the rank is unknown; pass rank, or call "
            "torch.distributed.init_process_group first"
        )
    number = 0 if rank is None else bounded("rank", rank, 0, bits=31)
    if number >= size:
        raise ValueError(f"rank is {number}, but world_size is {size}; ranks count from 0")
    return number, size
