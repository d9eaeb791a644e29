"""Every private name of transformers, trl and accelerate that we rely on.

Any release of those libraries may change a name. `tests/trainer/test_private_api.py` then says
which, and it also checks that no other module uses these names directly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

# The method that an override replaces.
Stock = Callable[..., Any]


class Private(NamedTuple):
    # The public class with this attribute, and the first major version of transformers to have it.
    owner: str
    name: str
    since: int = 4

    def of(self, holder: object, *default: object) -> Any:
        return getattr(holder, self.name, *default)

    def set(self, holder: object, value: object) -> None:
        setattr(holder, self.name, value)

    def override(self, method: Callable[..., Any]) -> object:
        """Makes a mixin's `method(self, stock, ...)` override the private method of this name.

        `stock` is the overridden method, as `super()` would give it.
        """
        return _Override(self.name, method)


@dataclass(frozen=True)
class _Override:
    name: str
    method: Callable[..., Any]

    def __set_name__(self, mixin: Any, _own_name: str) -> None:
        def call(trainer: object, *args: Any, **kwargs: Any) -> Any:
            return self.method(trainer, getattr(super(mixin, trainer), self.name), *args, **kwargs)

        setattr(mixin, self.name, call)


_TRAINER = "transformers.Trainer"
INNER_TRAINING_LOOP = Private(_TRAINER, "_inner_training_loop")
RUN_EPOCH = Private(_TRAINER, "_run_epoch", since=5)
PREPARE_INPUTS = Private(_TRAINER, "_prepare_inputs")
REMOVE_UNUSED_COLUMNS = Private(_TRAINER, "_remove_unused_columns")
COLLATOR_WITH_REMOVED_COLUMNS = Private(_TRAINER, "_get_collator_with_removed_columns")
SIGNATURE_COLUMNS = Private(_TRAINER, "_signature_columns")
SET_SIGNATURE_COLUMNS = Private(_TRAINER, "_set_signature_columns_if_needed")
GET_DATALOADER = Private(_TRAINER, "_get_dataloader")
GET_TRAIN_SAMPLER = Private(_TRAINER, "_get_train_sampler")
EVAL_DATALOADERS = Private(_TRAINER, "_eval_dataloaders")
TRAIN_BATCH_SIZE = Private(_TRAINER, "_train_batch_size")

PREPARED_DATALOADERS = Private("accelerate.Accelerator", "_dataloaders")

TRL_BASE_CLASS = Private("trl.SFTTrainer", "_BaseTrainer")
REQUIRE_LABELS = Private("trl.SFTTrainer", "_reject_skip_prepare_without_labels")
_GRPO = "trl.GRPOTrainer"
COMPUTE_LOSS = Private(_GRPO, "_compute_loss")
LOG_PROBABILITIES = Private(_GRPO, "_get_per_token_logps_and_entropies")
CALCULATE_REWARDS = Private(_GRPO, "_calculate_rewards")
BUFFERED_INPUTS = Private(_GRPO, "_buffered_inputs")
MICRO_STEP = Private(_GRPO, "_step")
HAS_ENTROPY_BONUS = Private(_GRPO, "_entropy_bonus_enabled")

ATTENTION_IMPLEMENTATION = Private("transformers.PretrainedConfig", "_attn_implementation")
CHECKPOINT_FUNCTION = Private("transformers.PreTrainedModel", "_gradient_checkpointing_func")
OWN_LOSS_FUNCTION = Private("transformers.PreTrainedModel", "_loss_function")
LOCAL_MASK_FUNCTIONS = Private("transformers.AttentionMaskInterface", "_local_mapping")

_TOKENIZER = "transformers.PreTrainedTokenizerFast"
PAD_ONE_ROW = Private(_TOKENIZER, "_pad")
PAD_TOKEN_TYPE_ID = Private(_TOKENIZER, "_pad_token_type_id")
SPECIAL_TOKENS = Private(_TOKENIZER, "_special_tokens_map")
EXTRA_SPECIAL_TOKENS = Private(_TOKENIZER, "_extra_special_tokens", since=5)
BACKEND_TOKENIZER = Private(_TOKENIZER, "_tokenizer")
CONVERT_ONE_TOKEN = Private(_TOKENIZER, "_convert_token_to_id_with_added_voc")
PAD_ONE_CLIP = Private("transformers.SequenceFeatureExtractor", "_pad")
TRUNCATE_ONE_CLIP = Private("transformers.SequenceFeatureExtractor", "_truncate")

# Hooks that users' subclasses override for transformers' collators. We only warn of them, so it
# does no harm if a release lacks one.
WHOLE_WORD_HOOKS = ("_whole_word_mask", "_calc_word_ids_and_prob_mask", "_shuffle")


def attention_of(module: Any) -> str:
    """The name of the attention function that a model of transformers uses, such as "sdpa"."""
    name: str = ATTENTION_IMPLEMENTATION.of(module.config)
    return name


def signature_columns(trainer: object) -> list[str]:
    """The columns that a trainer keeps when it removes the unused ones."""
    SET_SIGNATURE_COLUMNS.of(trainer)()
    columns: list[str] = SIGNATURE_COLUMNS.of(trainer)
    return columns
