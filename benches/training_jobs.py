"""Training jobs with real models, on which contenders take their steps in turn.

python benches/training_jobs.py classify stock compact
"""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
import transformers
from datasets import Dataset
from torch.overrides import TorchFunctionMode

import fastcollate
import gsm8k
from fastcollate.model.compaction import choice
from unique import unique_tokens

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


def _drawn(row):
    def rows(count, tokenizer):
        rng = np.random.default_rng(0)
        return [row(rng, tokenizer) for _ in range(count)]

    return rows


@dataclass(frozen=True)
class Job:
    model: str
    # A head for a `Trainer`, or one of trl's trainers.
    kind: str
    rows: object
    batch_size: int
    steps: int
    target: float | None = None


JOBS = {
    "classify": Job(MINILM, "SequenceClassification", _drawn(_classes), 32, 4),
    "real text": Job(MINILM, "SequenceClassification", _drawn(_paragraph), 32, 4),
    "masked": Job(DISTILBERT, "MaskedLM", _drawn(_text), 16, 3),
    "chat": Job(SMOLLM, "CausalLM", _drawn(_chat(24)), 8, 3),
    "system prompt": Job(SMOLLM, "CausalLM", _drawn(_chat(500)), 4, 2),
    "preference": Job(SMOLLM, "DPO", _drawn(_pair), 4, 2),
    "no waste": Job(SMOLLM, "CausalLM", _drawn(_even), 4, 8, 0.98),
    "GSM8K chats": Job(SMOLLM, "CausalLM", gsm8k.chats, 8, 2),
    "GSM8K pairs": Job(SMOLLM, "DPO", gsm8k.pairs, 4, 2),
    "GSM8K groups": Job(SMOLLM, "CausalLM", gsm8k.groups, 4, 1),
    "GSM8K three-shot": Job(SMOLLM, "SFT", gsm8k.three_shot, 8, 1, 3.0),
}
CONTENDERS = ("stock", "compact", "batch_rebalance")


def build(name, contender, folder):
    job = JOBS[name]
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    head = "CausalLM" if job.kind in ("DPO", "SFT") else job.kind
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(job.model, dtype="float32")
    rows = Dataset.from_list(job.rows(job.steps * job.batch_size, tokenizer))
    # Rebalancing moves rows between the batches of a step, so it needs several.
    accumulated = 4 if contender == "batch_rebalance" else 1
    options = {"per_device_train_batch_size": job.batch_size // accumulated, "num_train_epochs": 1}
    options |= {"gradient_accumulation_steps": accumulated, "use_cpu": True, "bf16": False}
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    options |= {"dataloader_pin_memory": False}
    if contender == "batch_rebalance":
        options["train_sampling_strategy"] = contender
    if job.kind in ("DPO", "SFT"):
        trainer = _of_trl(job.kind, model, tokenizer, rows, folder, options)
    else:
        collator = {
            "SequenceClassification": transformers.DataCollatorWithPadding,
            "MaskedLM": transformers.DataCollatorForLanguageModeling,
            "CausalLM": transformers.DataCollatorForSeq2Seq,
        }[job.kind](tokenizer)
        arguments = transformers.TrainingArguments(folder, **options)
        trainer = transformers.Trainer(model, arguments, collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return fastcollate.attach(trainer, compact=True) if contender == "compact" else trainer


def _of_trl(kind, model, tokenizer, rows, folder, options):
    import trl

    class Trainer(getattr(trl, f"{kind}Trainer")):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    arguments = getattr(trl, f"{kind}Config")(folder, gradient_checkpointing=False, **options)
    return Trainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer)


class _LayerWork(TorchFunctionMode):
    """Counts the multiply-adds of the layers' linear maps, in forward passes with a gradient."""

    def __init__(self, model):
        super().__init__()
        self.weights = {id(one) for name, one in model.named_parameters() if ".layer" in name}
        self.count = 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        is_linear = function is torch.nn.functional.linear
        if is_linear and id(args[1]) in self.weights and torch.is_grad_enabled():
            self.count += args[0].numel() * len(args[1])
        return function(*args, **kwargs or {})


def _first_step(trainer):
    """It warms up. Gives the seconds of the checks, the most bytes of tensors, and the work."""
    seconds, without_effects = [], choice.without_effects

    @contextmanager
    def timed(*arguments, **options):
        start = time.perf_counter()
        with without_effects(*arguments, **options):
            yield
        seconds.append(time.perf_counter() - start)

    trainer.args.max_steps = 1
    with (
        mock.patch.object(choice, "without_effects", timed),
        torch.autograd.profiler.profile(profile_memory=True) as recorded,
        _LayerWork(trainer.model) as work,
    ):
        trainer.train()
    trainer.args.max_steps = -1
    events = sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns())
    weights = sum(part.nbytes for part in trainer.model.parameters())
    peak = weights + int(np.cumsum([event.nbytes() for event in events]).max())
    return {"check": sum(seconds), "peak": peak, "work": work.count}


class Turns(transformers.TrainerCallback):
    """Lets one trainer run at a time, a step each, so that a busy spell hits them all."""

    def __init__(self, own, following):
        self.own, self.following, self.seconds = own, following, []

    def on_epoch_begin(self, *_, **__):
        assert self.own.acquire(timeout=600)
        self.start = time.perf_counter()

    def on_step_end(self, _args, state, *_, **__):
        self.seconds.append(time.perf_counter() - self.start)
        self.following.release()
        self.on_epoch_begin()
        if state.global_step == state.max_steps:
            self.following.release()


def in_turn(trainers):
    """The mean seconds of each trainer's steps."""
    turns = [threading.Semaphore(0) for _ in trainers]
    clocks = [Turns(own, following) for own, following in pairwise([*turns, turns[0]])]
    for trainer, clock in zip(trainers, clocks, strict=True):
        trainer.add_callback(clock)
    # By then all have prepared, and wait.
    threading.Timer(5, turns[0].release).start()
    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(lambda trainer: trainer.train(), trainers))
    return [float(np.mean(clock.seconds)) for clock in clocks]


def measure(name, *contenders):
    found, batches = {}, []
    with tempfile.TemporaryDirectory() as folder:
        trainers = [build(name, contender, folder) for contender in contenders]
        trainers[0].model.register_forward_pre_hook(
            lambda _model, _args, batch: batches.append(batch), with_kwargs=True
        )
        for contender, trainer in zip(contenders, trainers, strict=True):
            found[contender] = _first_step(trainer)
        for contender, seconds in zip(contenders, in_turn(trainers), strict=True):
            found[contender]["seconds"] = seconds
    is_causal = trainers[0].model.can_generate()
    unique = [unique_tokens(batch, is_causal) for batch in batches]
    positions = [batch["input_ids"].numel() for batch in batches]
    real = sum(int(batch["attention_mask"].sum()) for batch in batches[1:])
    shares = {"real": real / sum(positions[1:]), "unique": sum(unique[1:]) / sum(positions[1:])}
    return found | shares | {"first unique": unique[0] / positions[0]}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
