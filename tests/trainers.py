"""Tiny trainers of transformers, and what the tests of `attach` run on each of two ranks."""

import functools
import gc
import os

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from datasets import Dataset

from fastcollate import DataCollatorForLanguageModeling, DataCollatorWithFlattening, attach, mix
from fastcollate.trainer.versions import transformers_version

SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>"}
FIRST_WORD, VOCABULARY = len(SPECIAL), 100

IS_5 = transformers_version() >= (5,)
needs_5 = pytest.mark.skipif(not IS_5, reason="needs a model of transformers 5")
resumes_exactly = pytest.mark.skipif(
    transformers_version() < (4, 57), reason="its Trainer resumes inexactly"
)


@functools.cache
def tokenizer():
    words = [*SPECIAL.values(), *(f"w{number}" for number in range(FIRST_WORD, VOCABULARY))]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model),
        model_input_names=["input_ids", "attention_mask"],
        **SPECIAL,
    )


def rows(count=23, **columns):
    """A row's first token is its own. Each further column is a function of the ids."""
    rng = np.random.default_rng(0)
    ids = [
        [FIRST_WORD + number, *rng.integers(FIRST_WORD, VOCABULARY, rng.integers(2, 16)).tolist()]
        for number in range(count)
    ]
    further = {name: [make(row) for row in ids] for name, make in columns.items()}
    return Dataset.from_dict({"input_ids": ids, **further})


def model(name, dropout=0.0, **changes):
    transformers.set_seed(0)
    kind = getattr(transformers, name)
    options = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "use_cache": False}
    if name.startswith("T5"):
        options |= {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        options |= {"decoder_start_token_id": 0, "dropout_rate": dropout}
    else:
        options |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        options |= {"num_hidden_layers": 1, "hidden_dropout_prob": dropout}
        options |= {"attention_probs_dropout_prob": dropout, "attention_dropout": dropout}
    if name.startswith("GPT2"):
        options |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    if name.startswith("ModernBert"):
        # The second layer sees 16 tokens to either side. Large weights make that matter.
        options |= {"num_hidden_layers": 2, "local_attention": 32, "initializer_range": 0.3}
    return kind(kind.config_class(**options | changes))


def build(folder, name, collator, data, dropout=0.0, kind=None, **options):
    kind = kind or transformers.Trainer
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    arguments = getattr(transformers, f"{'Seq2Seq' * is_seq2seq}TrainingArguments")
    defaults = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    defaults |= {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", "report_to": []}
    defaults |= {"disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = arguments(str(folder), **defaults | options)
    built = model(name, dropout) if isinstance(name, str) else name
    trainer = kind(built, arguments, collator, data, data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def watch(trainer):
    """A list that gets each batch that reaches the model."""
    batches = []
    trainer.model.register_forward_pre_hook(
        lambda _model, _args, batch: batches.append(dict(batch)), with_kwargs=True
    )
    return batches


def row_numbers(batches):
    numbers = []
    for batch in batches:
        ids = torch.where(batch["input_ids"] == 2, batch["labels"], batch["input_ids"])
        firsts = ids[batch["position_ids"] == 0] if "position_ids" in batch else ids[:, 0]
        numbers += (firsts - FIRST_WORD).tolist()
    return numbers


def losses(trainer):
    trainer.train()
    return [step["loss"] for step in trainer.state.log_history if "loss" in step]


def weights(trainer):
    return torch.cat([part.detach().flatten() for part in trainer.model.parameters()]).numpy()


def masking(**options):
    """Every target gets the mask token, so that `row_numbers` can undo it."""
    options = {"mlm_probability": 0.5, "mask_replace_prob": 1, "random_replace_prob": 0} | options
    return DataCollatorForLanguageModeling(tokenizer(), **options)


# With this, one step takes the gradient from the weights.
DESCENT = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
DESCENT |= {"lr_scheduler_type": "constant"}

RUNS = {
    "rows": ("BertForMaskedLM", masking, {}),
    "max_tokens": ("BertForMaskedLM", masking, {"max_tokens": 40}),
    "pack": ("LlamaForCausalLM", DataCollatorWithFlattening, {"pack": 32}),
}


def broken_and_unbroken(folder, run, data, resumed_from, **options):
    """The unbroken run's batches and weights, and the weights after resuming at some steps."""
    name, collator, budget = RUNS[run]

    def make(**saving):
        options.setdefault("num_train_epochs", 2)
        return attach(build(folder, name, collator(), data, 0.1, **options, **saving), **budget)

    unbroken = make(save_strategy="steps", save_steps=1)
    batches = watch(unbroken)
    unbroken.train()
    unbroken.accelerator.wait_for_everyone()
    resumed = []
    for step in resumed_from(unbroken.state.global_step):
        trainer = make()
        trainer.train(f"{folder}/checkpoint-{step}")
        resumed.append(weights(trainer))
    return batches, weights(unbroken), resumed


def become_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    gc.freeze()  # Each `train` collects garbage, which would walk all that was imported.


def streams_of_a_rank(folder, rank):
    """For a shared stream and a split one: an epoch's steps and rows, and the weights after it."""
    from datasets.distributed import split_dataset_by_node

    become_rank(rank)
    whole, results = rows(80).to_iterable_dataset(2), []
    for run in ("max_tokens", "pack"):
        name, collator, budget = RUNS[run]
        for data in (whole, split_dataset_by_node(whole, rank, 2)):
            trainer = build(folder, name, collator(), data, max_steps=15, ddp_backend="gloo")
            batches = list(attach(trainer, **budget).get_train_dataloader())
            trainer.train()
            results.append((len(batches), row_numbers(batches), weights(trainer)))
    return results


def runs_of_a_rank(folder, rank):
    become_rank(rank)
    # transformers 4.57 loads the optimizer onto "cpu:0", a place that torch does not know.
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    results = {}
    for run in RUNS:
        data = rows(24 if run == "rows" else 23)
        batches, unbroken, resumed = broken_and_unbroken(
            folder / run, run, data, lambda steps: [steps // 2, steps - 1], **options
        )
        half = len(batches) // 2
        epochs = row_numbers(batches[:half]), row_numbers(batches[half:])
        results[run] = len(batches), epochs, unbroken, resumed

    causal = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    options |= {"gradient_accumulation_steps": 99, "average_tokens_across_devices": True, **DESCENT}
    trainer = attach(build(folder, "LlamaForCausalLM", causal, rows(), **options), max_tokens=40)
    trainer.train()
    results["one step"] = weights(trainer)

    trainer = attach(
        build(folder, "BertForMaskedLM", masking(), rows(), ddp_backend="gloo"), max_tokens=40
    )
    results["predicted"] = trainer.predict(rows()).label_ids
    return results


def resumable(folder, kind, **options):
    """A trainer with a budget that saves every step, and the list of the batches that it takes."""
    data = rows(90)
    if kind == "mixture":
        data = mix([data.select(range(30)), list(data)[30:]], [1, 2])
    elif kind == "stream":
        data = data.to_iterable_dataset()
    options |= {"max_steps": 40} if kind == "stream" else {"num_train_epochs": 2}
    options |= {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    trainer = attach(build(folder, "BertForMaskedLM", masking(), data, **options), max_tokens=40)
    return trainer, watch(trainer)


RESUMED = ("dataset", "mixture", "stream")


def changed_ranks_of_a_rank(folder, rank):
    """Goes on from the third step of one process."""
    become_rank(rank)
    results = {}
    for kind in RESUMED:
        options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
        trainer, batches = resumable(folder / kind, kind, **options)
        trainer.train(f"{folder}/{kind}-alone/checkpoint-3")
        results[kind] = [row_numbers([batch]) for batch in batches]
    return results
