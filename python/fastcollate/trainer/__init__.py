"""The public `attach` and `profile`, which work on a trainer that is already built."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from fastcollate.model.compaction.compact_options import CompactOptions, Method
from fastcollate.trainer.profiling.profile_report import Profile
from fastcollate.trainer.versions import check_trainer

if TYPE_CHECKING:
    from transformers import Trainer

T = TypeVar("T", bound="Trainer")


def attach(
    trainer: T,
    *,
    max_tokens: int | None = None,
    pack: int | None = None,
    compact: bool | Method = False,
) -> T:
    """Makes a `Trainer`, or trl's SFT, DPO, KTO or reward trainer, collate with fastcollate.

    A stock collator is replaced by ours with the same settings. Ours reads Arrow without a copy,
    and the trainer keeps the columns that it needs. Random masking differs in each epoch, and is
    the same in each evaluation and after resuming from a checkpoint. A second call of `attach`
    replaces the first one's arguments.

    >>> from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments
    >>> config = BertConfig(hidden_size=12, intermediate_size=12, num_hidden_layers=1)
    >>> rows = [{"input_ids": [2000] * length} for length in (2, 8, 3, 7, 2, 4)]
    >>> trainer = Trainer(
    ...     BertForMaskedLM(config),
    ...     TrainingArguments("output", use_cpu=True, report_to=[]),
    ...     DataCollatorForLanguageModeling(tokenizer),
    ...     rows,
    ... )
    >>> batches = attach(trainer, max_tokens=16).get_train_dataloader()
    >>> sorted(tuple(batch["input_ids"].shape) for batch in batches)
    [(2, 8), (4, 4)]

    Args:
        trainer: A built trainer. It is changed, and returned.
        max_tokens: Trains on batches of rows of similar length, with rows × padded width within
            this, in place of `per_device_train_batch_size` rows.
        pack: Packs rows into batches of at most this many tokens, as an alternative to
            `max_tokens`. `attach` runs the model to find a layout in which packed rows can't
            attend to each other. Evaluation stays padded.
        compact: Skips the work on padding, on logits without a label and on shared prefixes. Each
            step keeps its rows, loss and gradient. It works with any collator, GRPO, RLOO and
            sentence-transformers. A name asks for one method: "split" runs rows of similar length
            together, "join" skips the padding, "prefix" also computes shared prefixes once, and
            "sparse" skips the logits.

    Raises:
        ValueError: The collator has no replacement, or the trainer can't take such batches.
    """
    check_trainer(trainer, "attach")
    from fastcollate.trainer.attached import attach_to
    from fastcollate.trainer.budget import Budget

    attach_to(trainer, Budget.of(max_tokens, pack), CompactOptions.of(compact))
    return trainer


def profile(trainer: Trainer) -> Profile:
    """Measures where a training step's time goes, and what `compact` would gain. Print the result.

    It takes a few steps' time, on the trainer's own model, data and device, and changes nothing.

    >>> from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments
    >>> config = BertConfig(hidden_size=12, intermediate_size=12, num_hidden_layers=1)
    >>> trainer = Trainer(
    ...     BertForMaskedLM(config),
    ...     TrainingArguments("output", use_cpu=True, report_to=[]),
    ...     DataCollatorForLanguageModeling(tokenizer),
    ...     [{"input_ids": [2000] * length} for length in (100, 20, 30, 50)],
    ... )
    >>> found = profile(trainer)
    >>> found.padding, found.ways["split"].gradient_difference < 1e-4
    (0.5, True)

    Returns:
        A report. `seconds` is one batch's forward and backward pass, and `fetching` the share of a
        step spent waiting for data. `padding` and `unlabelled` are shares of the positions.
        `speedup` is the gain of `compact=True`, and `ways` gives each method's `speedup`,
        `gradient_difference` and `problem`. `max_tokens` is a budget that keeps the number of
        steps, `data` describes a sample of the rows, `notes` has further advice, and `call` is the
        line to paste.
    """
    check_trainer(trainer, "profile")
    from fastcollate.data.sources.previewed import previewing
    from fastcollate.trainer.profiling.profiler import measure

    with previewing(trainer):
        return measure(trainer)
