"""What kind of trainer `attach` is given, and the versions of transformers that it serves."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer


def transformers_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def stock_class(trainer: Trainer) -> type[Trainer]:
    """The trainer's class as it was before `attach`."""
    return getattr(trainer, "_stock", type(trainer))


def is_online(trainer: Trainer) -> bool:
    """Whether it generates its own batches, as GRPO and RLOO do."""
    kinds = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.trainer."))
    return any(kind.__name__ in ("GRPOTrainer", "RLOOTrainer") for kind in kinds)


def check_collates(trainer: Trainer) -> None:
    if any(kind.__module__.startswith("sentence_transformers.") for kind in type(trainer).__mro__):
        raise ValueError(
            "sentence-transformers' trainers are unsupported by attach, unless compact=True is its "
            "only argument: their losses need the columns that their own collator makes"
        )


def check_trainer(trainer: Trainer, caller: str) -> None:
    if not hasattr(trainer, "data_collator") or not hasattr(trainer, "callback_handler"):
        raise ValueError(f"{caller} takes a built trainer, not a {type(trainer).__name__}")
    # Earlier trainers lack methods that we call, and scale losses in another way.
    if transformers_version() < (4, 53):
        version = sys.modules["transformers"].__version__
        raise ImportError(
            f"{caller} needs transformers 4.53 or later, not {version}: upgrade it, or give the "
            "trainer a fastcollate collator without attach"
        )
