"""Scoring, GRPO and retrieval through their real clients, on GSM8K.

python benches/client_jobs.py scoring
"""

import json
import sys
import tempfile
import time
from contextlib import nullcontext

import numpy as np
import sentence_transformers as st
import transformers
from datasets import Dataset

import fastcollate
import gsm8k
from training_jobs import MINILM, SMOLLM, in_turn
from unique import unique_tokens

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUIET = {
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}
QUIET |= {"dataloader_pin_memory": False}


def _smollm():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")


def _batches_of(model):
    """A list that gets the arguments of each call of a model of transformers."""
    batches, forward = [], model.forward

    def recording(*args, **kwargs):
        ids = args[0] if args else kwargs["input_ids"]
        batches.append({"attention_mask": ids * 0 + 1} | kwargs | {"input_ids": ids})
        return forward(*args, **kwargs)

    recording.__wrapped__, model.forward = forward, recording
    return batches


def _unique_share(batches, is_causal):
    unique = sum(unique_tokens(batch, is_causal) for batch in batches)
    return unique / sum(batch["input_ids"].numel() for batch in batches)


def _inference(model, inner, score, chunks):
    """Stock and the block score each chunk in turn, after two rows to warm up."""
    for block in (nullcontext(), fastcollate.compacting(model)):
        with block:
            score(chunks[0][:2])
    seconds, scores, batches = [0.0, 0.0], [[], []], _batches_of(inner)
    for chunk in chunks:
        for side, block in enumerate((nullcontext(), fastcollate.compacting(model))):
            start, before = time.perf_counter(), len(batches)
            with block:
                scores[side] += list(score(chunk))
            seconds[side] += time.perf_counter() - start
            del batches[before if side else len(batches) :]
    difference = np.abs(np.subtract(*scores)).max() / np.abs(scores[0]).max()
    return {
        "seconds": seconds,
        "unique": _unique_share(batches, True),
        "difference": float(difference),
    }


def scoring():
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = _smollm()
    harness = HFLM(
        model, tokenizer=transformers.AutoTokenizer.from_pretrained(SMOLLM), batch_size=8
    )
    pairs = [
        (gsm8k.prompt(question, 5), f" {one['solution']}")
        for question, solutions in gsm8k.solved()[:8]
        for one in solutions
    ]
    requests = [Instance("loglikelihood", {}, pair, at) for at, pair in enumerate(pairs)]

    def score(chunk):
        return [found for found, _ in harness.loglikelihood(chunk, disable_tqdm=True)]

    return _inference(model, model, score, [requests])


def reranking():
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    transformer = Transformer(
        SMOLLM, transformer_task="text-generation", model_kwargs={"dtype": "float32"}
    )
    # SmolLM2 is no trained reranker, but it does the work of one.
    transformer.tokenizer.chat_template = (
        "<|im_start|>system\nJudge whether the document answers the query. Reply with yes or no."
        "<|im_end|>\n<|im_start|>user\nQuery: {{ messages[0].content }}\n"
        "Document: {{ messages[1].content }}<|im_end|>\n<|im_start|>assistant\n"
    )
    yes, no = transformer.tokenizer.convert_tokens_to_ids(["yes", "no"])
    model, rows = st.CrossEncoder(modules=[transformer, LogitScore(yes, no)]), gsm8k.read("train")
    chunks = [
        [(rows[at]["question"], row["answer"]) for row in rows[at : at + 32]] for at in (0, 32, 64)
    ]
    return _inference(model, transformer.model, model.predict, chunks)


def _retrieval(kind, name, make_loss, columns):
    with tempfile.TemporaryDirectory() as folder:
        trainers = []
        for _ in range(2):
            transformers.set_seed(0)
            model = getattr(st, kind)(name, device="cpu")
            options = QUIET | {"per_device_train_batch_size": 32, "num_train_epochs": 1}
            arguments = getattr(st, f"{kind}TrainingArguments")(folder, **options)
            rows = Dataset.from_dict(columns)
            trainers.append(
                getattr(st, f"{kind}Trainer")(model, arguments, rows, loss=make_loss(model))
            )
            trainers[-1].remove_callback(transformers.PrinterCallback)
        fastcollate.attach(trainers[1], compact=True)
        for trainer in trainers:  # To warm up.
            trainer.args.max_steps = 1
            trainer.train()
            trainer.args.max_steps = -1
        batches = _batches_of(trainers[0].model[0].model)
        return {"seconds": in_turn(trainers), "unique": _unique_share(batches, False)}


def embedding():
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    rows = gsm8k.read("train")[:160]
    columns = {name: [row[name] for row in rows] for name in ("question", "answer")}
    return _retrieval("SentenceTransformer", MINILM, MultipleNegativesRankingLoss, columns)


def cross_encoder():
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    rows = [(question, one) for question, solutions in gsm8k.solved()[:32] for one in solutions]
    columns = {"question": [question for question, _ in rows]}
    columns |= {"solution": [one["solution"] for _, one in rows]}
    columns |= {"label": [float(one["is_correct"]) for _, one in rows]}
    return _retrieval("CrossEncoder", CROSS_ENCODER, BinaryCrossEntropyLoss, columns)


def grpo():
    """One step: two three-shot prompts with eight answers each, in two micro-batches."""
    import trl

    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    def timed(seconds, function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    prompts = [gsm8k.prompt(row["question"], 3) for row in gsm8k.read("train")[3:5]]
    options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "max_steps": 1}
    options |= {"num_generations": 8, "max_completion_length": 96, "gradient_checkpointing": False}
    found = {"seconds": [], "whole": []}
    for is_compacted in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            transformers.set_seed(0)
            arguments = trl.GRPOConfig(folder, **QUIET | options)
            rows = Dataset.from_dict({"prompt": prompts})
            trainer = trl.GRPOTrainer(_smollm(), reward, arguments, train_dataset=rows)
            trainer.remove_callback(transformers.PrinterCallback)
            generating = []
            trainer._generate = timed(generating, trainer._generate)
            if is_compacted:
                fastcollate.attach(trainer, compact=True)
            timed(found["whole"], trainer.train)()
            found["seconds"].append(found["whole"][-1] - sum(generating))
    return found


JOBS = {job.__name__: job for job in (scoring, grpo, embedding, cross_encoder, reranking)}

if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]]()))
