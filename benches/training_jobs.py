"""Training jobs with real models, on which contenders take their steps in turn.

python benches/training_jobs.py classify cpu stock compact
"""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import transformers
from datasets import Dataset
from transformers.trainer_pt_utils import LengthGroupedSampler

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
    is_grouped = contender == "group_by_length"
    rows = [job.row(rng, tokenizer) for _ in range((200 if is_grouped else steps) * job.batch_size)]
    rows = Dataset.from_list(_some_grouped(rows, job.batch_size, steps) if is_grouped else rows)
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
        options["train_sampling_strategy"] = "sequential" if is_grouped else contender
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


def _some_grouped(rows, size, steps):
    """`group_by_length` sorts 50 batches at a time, and in a short epoch next to none. So it gets a
    long one, of whose batches these are evenly spread in width.
    """
    order = list(LengthGroupedSampler(size, lengths=[len(row["input_ids"]) for row in rows]))
    batches = [[rows[n] for n in order[at : at + size]] for at in range(0, len(order), size)]
    batches.sort(key=lambda batch: max(len(row["input_ids"]) for row in batch))
    chosen = (np.arange(steps) + 0.5) * len(batches) // steps
    return [row for at in chosen for row in batches[int(at)]]


def _for_preferences(model, tokenizer, rows, folder, options):
    import trl

    class DPOTrainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    arguments = trl.DPOConfig(folder, gradient_checkpointing=False, **options)
    return DPOTrainer(model, None, arguments, train_dataset=rows, processing_class=tokenizer)


def _now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _first_step(trainer):
    """It warms up. Gives the seconds of `compact`'s check, and the most bytes of tensors."""
    checks, check = [], Proof.check

    def timed_check(*arguments):
        start = _now()
        check(*arguments)
        checks.append(_now() - start)

    trainer.args.max_steps = 1
    with (
        mock.patch.object(Proof, "check", timed_check),
        torch.autograd.profiler.profile(profile_memory=True) as recorded,
    ):
        trainer.train()
    trainer.args.max_steps = -1
    events = sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns())
    is_here = [event.device_type().name.lower() == trainer.args.device.type for event in events]
    changes = [event.nbytes() for event, counts in zip(events, is_here, strict=True) if counts]
    weights = sum(part.nbytes for part in trainer.model.parameters())
    return {"check": sum(checks), "peak": weights + int(np.cumsum(changes).max())}


class Turns(transformers.TrainerCallback):
    """Lets one trainer run at a time, a step each, so that a busy spell hits them all."""

    def __init__(self, own, following):
        self.own, self.following, self.seconds = own, following, []

    def on_epoch_begin(self, *_, **__):
        assert self.own.acquire(timeout=600)
        self.start = _now()

    def on_step_end(self, _args, state, *_, **__):
        self.seconds.append(_now() - self.start)
        self.following.release()
        self.on_epoch_begin()
        if state.global_step == state.max_steps:
            self.following.release()


def measure(name, device, *contenders):
    found, trainers, clocks, masks = {}, [], [], []
    turns = [threading.Semaphore(0) for _ in contenders]
    with tempfile.TemporaryDirectory() as folder:
        for number, contender in enumerate(contenders):
            trainers.append(build(name, contender, folder, device))
            found[contender] = _first_step(trainers[-1])
            clocks.append(Turns(turns[number], turns[(number + 1) % len(turns)]))
            trainers[-1].add_callback(clocks[-1])
        trainers[0].model.register_forward_pre_hook(
            lambda _model, _args, batch: masks.append(batch["attention_mask"]), with_kwargs=True
        )
        # By then all have prepared, and wait.
        threading.Timer(10, turns[0].release).start()
        with ThreadPoolExecutor(len(trainers)) as pool:
            list(pool.map(lambda trainer: trainer.train(), trainers))
    # Only `group_by_length` has other rows, and its time is scaled to the others' tokens.
    tokens = [
        sum(len(row.get("input_ids") or row["prompt_ids"]) for row in one.train_dataset)
        for one in trainers
    ]
    for contender, clock, own in zip(contenders, clocks, tokens, strict=True):
        found[contender]["seconds"] = float(np.mean(clock.seconds)) * tokens[0] / own
    found["padding"] = 1 - sum(int(mask.sum()) for mask in masks) / sum(map(torch.numel, masks))
    return found


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
