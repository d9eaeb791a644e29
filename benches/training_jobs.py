"""Training jobs with real models, and one contender's epoch of one of them.

    python benches/training_jobs.py classify compact

Each runs in a process of its own, so that its peak memory is its own.
"""

import json
import resource
import sys
import tempfile
import time
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from datasets import Dataset

import fastcollate
from fastcollate.compaction.proof import Proof

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _ids(rng, median, sigma, most):
    length = np.clip(round(rng.lognormal(np.log(median), sigma)), 4, most)
    return rng.integers(1_000, 30_000, length).tolist()


def _classes(rng, _):
    return {"input_ids": _ids(rng, 60, 0.8, 512), "labels": int(rng.integers(2))}


def _text(rng, _):
    return {"input_ids": _ids(rng, 80, 0.8, 512)}


def _chat(shared):
    def row(rng, _):
        prompt = [*range(1_000, 1_000 + shared), *_ids(rng, 30, 0.8, 200)]
        reply = _ids(rng, 40, 1.0, 300)
        return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}

    return row


def _pair(rng, _):
    answers = {name: _ids(rng, 40, 0.8, 200) for name in ("chosen_ids", "rejected_ids")}
    return {"prompt_ids": _ids(rng, 80, 0.6, 300), **answers}


def _even(rng, _):
    ids = _ids(rng, 64, 0, 64)
    return {"input_ids": ids, "labels": ids}


def _paragraph(rng, tokenizer):
    """Of the Python manual, which comes with Python."""
    from pydoc_data.topics import topics

    paragraphs = [part for text in topics.values() for part in text.split("\n\n") if len(part) > 40]
    text = paragraphs[rng.integers(len(paragraphs))]
    return {"input_ids": tokenizer(text, truncation=True).input_ids, "labels": int(">>>" in text)}


@dataclass(frozen=True)
class Job:
    model: str
    head: str
    row: object
    batch_size: int
    steps: int
    target: float | None = None


JOBS = {
    "classify": Job(MINILM, "SequenceClassification", _classes, 32, 6, 3.0),
    "masked": Job(DISTILBERT, "MaskedLM", _text, 16, 4, 3.0),
    "chat": Job(SMOLLM, "CausalLM", _chat(24), 8, 4, 1.6),
    "preference": Job(SMOLLM, "CausalLM", _pair, 4, 3, 1.6),
    "system prompt": Job(SMOLLM, "CausalLM", _chat(500), 4, 2),
    "real text": Job(MINILM, "SequenceClassification", _paragraph, 32, 6),
    "no waste": Job(SMOLLM, "CausalLM", _even, 4, 8, 0.97),
}
CONTENDERS = ("stock", "compact", "group_by_length", "batch_rebalance")


def build(name, contender, folder, device="cpu"):
    job, rng = JOBS[name], np.random.default_rng(0)
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    kind = getattr(transformers, f"AutoModelFor{job.head}")
    model = kind.from_pretrained(job.model, dtype=torch.float32)
    steps = job.steps * (1 if device == "cpu" else 25)
    rows = Dataset.from_list([job.row(rng, tokenizer) for _ in range(steps * job.batch_size)])
    # Rebalancing moves rows between the batches of a step, so it needs several.
    accumulated = 4 if contender == "batch_rebalance" else 1
    options = {"per_device_train_batch_size": job.batch_size // accumulated, "num_train_epochs": 1}
    options |= {"gradient_accumulation_steps": accumulated}
    options |= {"use_cpu": device == "cpu", "bf16": device != "cpu", "report_to": []}
    options |= {
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": device != "cpu",
    }
    if contender in CONTENDERS[2:]:
        options["train_sampling_strategy"] = contender
    if name == "preference":
        trainer = _for_preferences(model, tokenizer, rows, folder, options)
    else:
        collator = {
            "SequenceClassification": transformers.DataCollatorWithPadding,
            "MaskedLM": transformers.DataCollatorForLanguageModeling,
            "CausalLM": transformers.DataCollatorForSeq2Seq,
        }[job.head](tokenizer)
        arguments = transformers.TrainingArguments(folder, **options)
        trainer = transformers.Trainer(model, arguments, collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return fastcollate.attach(trainer, compact=True) if contender == "compact" else trainer


def _for_preferences(model, tokenizer, rows, folder, options):
    import trl

    class DPOTrainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    arguments = trl.DPOConfig(folder, gradient_checkpointing=False, **options)
    return DPOTrainer(model, None, arguments, train_dataset=rows, processing_class=tokenizer)


def measure(name, contender, device="cpu"):
    """One step warms up, and has `compact`'s check. Then a whole epoch is timed."""
    checks, marks, masks, check = [], [], [], Proof.check

    def now():
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed_check(*arguments):
        start = now()
        check(*arguments)
        checks.append(now() - start)

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            marks.append(now())

        on_epoch_end = on_epoch_begin

    Proof.check = timed_check
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(name, contender, folder, device)
        trainer.add_callback(Clock())
        trainer.args.max_steps = 1
        trainer.train()
        trainer.args.max_steps, first_check = -1, sum(checks)
        trainer.model.register_forward_pre_hook(
            lambda _model, _args, batch: masks.append(batch["attention_mask"]), with_kwargs=True
        )
        trainer.train()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": (marks[-1] - marks[-2]) / trainer.state.global_step,
        "check": first_check,
        "peak": on_host if device == "cpu" else torch.cuda.max_memory_allocated(),
        "padding": 1 - sum(int(mask.sum()) for mask in masks) / sum(map(torch.numel, masks)),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
