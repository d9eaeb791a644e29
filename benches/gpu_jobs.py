"""A decoder of 1.2B weights and batches for it, made without any download."""

import numpy as np
import torch
import transformers

import fastcollate
from tiny import TOKENIZER

# The shape of Llama 3.2 1B.
CONFIG = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192}
CONFIG |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
# The rows, the tokens that all share, the rows in a group, and the median prompt and answer.
JOBS = {
    "chats": (32, 24, 1, 70, 130),
    "pairs": (32, 24, 2, 200, 130),
    "five-shot groups": (16, 800, 4, 70, 130),
    "no waste": (16, 0, 1, 256, 256),
}


def decoder(device):
    config = transformers.LlamaConfig(**CONFIG, tie_word_embeddings=True, use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def batch_of(job):
    count, shared, group, *medians = JOBS[job]
    rng, rows, is_even = np.random.default_rng(0), [], job == "no waste"

    def ids(median):
        return rng.integers(2, 1000, round(median * rng.lognormal(0, 0.4 * (not is_even)))).tolist()

    for _ in range(count // group):
        prompt = [*range(2, 2 + shared), *ids(medians[0])]
        for answer in (ids(medians[1]) for _ in range(group)):
            labels = prompt if is_even else [-100] * len(prompt)
            rows.append({"input_ids": prompt + answer, "labels": labels + answer})
    return dict(fastcollate.DataCollatorForSeq2Seq(TOKENIZER)(rows))


def plain_step(model, batch):
    model(**batch).loss.backward()


def compact_step(model, batch):
    for part, weight in fastcollate.compact(model, batch):
        (model(**part).loss * weight).backward()
