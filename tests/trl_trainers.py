"""Tiny trainers of trl, and what their tests run on each of two ranks."""

import numpy as np
import torch
import transformers
from datasets import Dataset

from fastcollate import attach
from trainers import become_rank, weights

WORDS = [f"w{number}" for number in range(40)]


def tokenizer():
    import tokenizers

    words = {word: at for at, word in enumerate(["<pad>", "<eos>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def build(kind, directory, rows, collator=None, adapter=None, **options):
    import trl

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS) + 2, num_hidden_layers=1, num_labels=1, pad_token_id=0, **sizes
    )
    transformers.set_seed(0)
    head = "SequenceClassification" if kind == "Reward" else "CausalLM"
    getattr(transformers, f"LlamaFor{head}")(config).save_pretrained(directory)
    if torch.distributed.is_initialized():  # Only rank 0 saves.
        torch.distributed.barrier()
    arguments = getattr(trl, f"{kind}Config")(
        directory,
        **{"use_cpu": True, "bf16": False},
        **{"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True},
        **{"max_steps": 3, "learning_rate": 0.01, "per_device_train_batch_size": 3}
        | {"gradient_checkpointing": False}
        | options,
    )
    return getattr(trl, f"{kind}Trainer")(
        str(directory),
        args=arguments,
        data_collator=collator,
        train_dataset=Dataset.from_dict(rows),
        processing_class=tokenizer(),
        peft_config=adapter,
    )


def texts(*columns):
    rng = np.random.default_rng(0)
    lengths = {name: rng.integers(2, 8, 24) for name in columns}
    return {name: [" ".join(rng.choice(WORDS, n)) + " " for n in lengths[name]] for name in columns}


RUNS = {
    "padded": ("SFT", texts("prompt", "completion"), {}),
    "packed": ("SFT", texts("text"), {"packing": True, "max_length": 16}),
    "padding-free": ("SFT", texts("text"), {"padding_free": True, "max_length": None}),
    "DPO": ("DPO", texts("prompt", "chosen", "rejected"), {"max_length": 10}),
    "KTO": ("KTO", texts("prompt", "completion") | {"label": [True, False] * 12}, {}),
    "reward": ("Reward", texts("chosen", "rejected") | {"margin": [0.5, 0.0] * 12}, {}),
}


def budgets_of_a_rank(folder, rank):
    """For each trainer: the lines of each of an epoch's batches, and the weights after it."""
    become_rank(rank)
    results = []
    for run in ("DPO", "KTO", "reward"):
        kind, rows, options = RUNS[run]
        options = options | {
            "max_length": 99,
            "max_steps": -1,
            "num_train_epochs": 1,
            "ddp_backend": "gloo",
        }
        trainer = attach(build(kind, folder / run, rows, **options), max_tokens=70)
        lines = [len(batch["input_ids"]) for batch in trainer.get_train_dataloader()]
        trainer.train()
        results.append((lines, weights(trainer)))
    return results
