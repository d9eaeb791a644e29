"""Recognises the trainers of transformers, trl and sentence-transformers.

It says which of the model's outputs each one's loss uses, and which trainers and kinds of
parallelism `attach` or `compact` can't support.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.nn import Module

from fastcollate.base import private_api
from fastcollate.model.compaction.compact_options import Caller
from fastcollate.model.dry_run import needs_one_part
from fastcollate.model.structure import RootInfo

if TYPE_CHECKING:
    from transformers import Trainer


# These trainers use only the loss that the model computes from the labels.
SUMS_OVER_ROWS = {"Trainer", "Seq2SeqTrainer", "SFTTrainer"}
KNOWN = SUMS_OVER_ROWS | {"DPOTrainer", "KTOTrainer", "RewardTrainer"}
ONLINE = {"GRPOTrainer", "RLOOTrainer"}
# sentence-transformers' trainers. Their stock losses use only the pooled outputs.
_RETRIEVAL = {"BaseTrainer", "CrossEncoderTrainer"}
_RETRIEVAL_LOSSES = tuple(
    f"sentence_transformers.{kind}.losses." for kind in ("sentence_transformer", "cross_encoder")
)
_PACKAGES = ("transformers.", "trl.trainer.", "sentence_transformers.")


def is_defined_by(names: set[str], trainer: Trainer, *methods: str) -> bool:
    """Whether all of these `methods` come from the library classes in `names`, not an override."""
    found = (getattr(stock_class(trainer), name, None) for name in methods)
    return all(
        method.__module__.startswith(_PACKAGES) and method.__qualname__.partition(".")[0] in names
        for method in found
        if method is not None
    )


def is_among(names: set[str], trainer: Trainer) -> bool:
    """Whether the trainer computes the unchanged loss of one of the classes in `names`."""
    # trl sets a string, to keep the trainer from scaling its loss.
    is_users = callable(trainer.compute_loss_func)
    return not is_users and is_defined_by(
        names, trainer, "compute_loss", private_api.COMPUTE_LOSS.name
    )


def is_stock_retrieval(trainer: Trainer, model: Module) -> bool:
    if not is_among(_RETRIEVAL, trainer) or RootInfo.of(model).has_unknown_head:
        return False
    losses = loss_modules(trainer)
    losses += [part for one in losses for part in one.modules() if "Loss" in type(part).__name__]
    return all(type(one).__module__.startswith((*_RETRIEVAL_LOSSES, "torch.")) for one in losses)


def loss_modules(trainer: Trainer) -> list[Module]:
    """The losses of a sentence-transformers trainer, which are modules, one for each dataset."""
    loss = getattr(trainer, "loss", None)
    found = loss.values() if isinstance(loss, dict) else [loss]
    return [one for one in found if isinstance(one, Module)]


def caller_of(trainer: Trainer, model: Module, *, is_training: bool) -> Caller:
    if is_online(trainer):
        # Whatever the loss is, it gets the log-probabilities from this one method.
        is_known = is_defined_by(ONLINE, trainer, private_api.LOG_PROBABILITIES.name)
        is_summed = is_among(ONLINE, trainer) and getattr(trainer, "top_entropy_quantile", 1) == 1
    else:
        is_known = is_among(KNOWN, trainer) and (
            is_training or is_defined_by(KNOWN, trainer, "prediction_step")
        )
        is_known = is_known or is_stock_retrieval(trainer, model)
        is_summed = is_among(SUMS_OVER_ROWS, trainer)
    return Caller(
        reads_only_loss=True,
        has_own_loss=not is_known,
        is_training=is_training,
        may_replay=not is_known,
        sums_over_rows=is_summed,
        needs_one_part=is_training and needs_one_part(model),
    )


def obstacle(trainer: Trainer) -> str | None:
    """Why none of the trainer's batches is compacted."""
    if trainer.args.device.type == "xla":
        return "XLA would compile the model again for each shape"
    if trainer.args.n_gpu > 1:
        return "one process drives several GPUs; start one for each"
    if ranks_share_batches(trainer):
        return "tensor, context and sequence parallelism are unsupported"
    return unsupported_trainer(trainer)


def unsupported_trainer(trainer: Trainer) -> str | None:
    # Several of trl's other trainers log means over all logits, or generate within their loss.
    of_trl = next((one for one in type(trainer).__mro__ if one.__module__.startswith("trl.")), None)
    if (
        of_trl
        and of_trl.__name__ not in KNOWN | {private_api.TRL_BASE_CLASS.name}
        and not is_online(trainer)
    ):
        return f"trl's {of_trl.__name__} is unsupported, since it may read the outputs at padding"
    return None


def stock_class(trainer: Trainer) -> type[Trainer]:
    """The trainer's class as it was before `attach`."""
    return getattr(trainer, "_stock", type(trainer))


def is_online(trainer: Trainer) -> bool:
    """Whether the trainer generates its batches with the model, as GRPO and RLOO do."""
    kinds = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.trainer."))
    return any(kind.__name__ in ("GRPOTrainer", "RLOOTrainer") for kind in kinds)


def is_sentence_transformers(trainer: Trainer) -> bool:
    return any(one.__module__.startswith("sentence_transformers.") for one in type(trainer).__mro__)


def check_collates(trainer: Trainer) -> None:
    if is_sentence_transformers(trainer):
        raise ValueError(
            "sentence-transformers' trainers are unsupported by attach, unless compact=True is its "
            "only argument: their losses need the columns that their own collator makes"
        )


def ranks_share_batches(trainer: Trainer) -> bool:
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(trainer.get_tp_size() > 1 or (config and config.non_data_parallel_size > 1))
