"""Code that `stack_check` and `head_check` share.

Each method of compacting is exact for models that are built as transformers' are. The checks catch
other models: they try a method on a few made-up tokens before it is first used on a model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from fastcollate.base import private_api, ranks
from fastcollate.model.compaction.compact_options import Unsupported
from fastcollate.model.compaction.kernels import CompactMask
from fastcollate.model.compaction.sharing import Sharing
from fastcollate.model.compare import compute_dtype

T = TypeVar("T")

# A check allows this many times the difference that one more rounding makes.
NOISES = 4


@dataclass(frozen=True)
class Verdict:
    """The result of one check."""

    # Why the method fails, if it does.
    problem: str | None = None
    # The largest relative difference of a token's output from the plain batch's.
    difference: float = 0.0
    # For "join" and "prefix", the most sharing that passed the check. For "sparse", how far the
    # model's loss shifts the labels.
    sharing: Sharing = Sharing.NONE
    shift: int = 0
    # For "split", whether the outputs at padding within a part also match the plain batch's.
    keeps_padding: bool = False


def settings_of(module: Module, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """The settings that can change a check's result, as a key that is the same on every rank."""
    weight = next(module.parameters())
    attention = private_api.attention_of(module)
    precision = weight.dtype, compute_dtype(weight)
    return weight.device, precision, attention, module.training, *flags(arguments).items()


def flags(arguments: dict[str, Any]) -> dict[str, bool]:
    return {name: value for name, value in arguments.items() if isinstance(value, bool)}


def attempt(trial: Callable[[], T], is_sharded: bool) -> T:
    """The trial's result, or `Unsupported` if it raises.

    Sharded ranks must call each layer together, so a failure on one rank is raised on all.
    """
    problem = None
    try:
        result = trial()
    except Unsupported as why:
        problem = str(why)
    except Exception as error:  # A model may raise anything at what it doesn't expect.
        problem = f"the check raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if CompactMask.__name__ in str(error):
            problem = "the model's layers compute attention without transformers' interface"
    if is_sharded and (distributed := ranks.distributed_if_initialized()):
        problems = [problem] * distributed.get_world_size()
        distributed.all_gather_object(problems, problem)
        problem = next(filter(None, problems), None)
    if problem:
        raise Unsupported(problem)
    return result


def made_up_ids(module: Module, count: int) -> Tensor:
    """Consecutive ids, away from the special tokens at either end of the vocabulary."""
    table = module.get_input_embeddings()
    size = getattr(table, "num_embeddings", None) or module.config.vocab_size
    return (size // 4 + torch.arange(count)) % size
