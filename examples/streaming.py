"""Trains a tiny language model on packs of a stream, stops, and resumes from a saved state."""

import json
import random
from itertools import islice

import torch
from datasets import IterableDataset
from transformers import LlamaConfig, LlamaForCausalLM

from fastcollate import DataCollatorWithFlattening, Loader

CAPACITY = 128


def documents():
    """Stands in for `load_dataset(..., streaming=True).map(tokenize)`. Each document counts up."""
    rng = random.Random(0)
    while True:
        start, length = rng.randrange(32), min(CAPACITY, 2 + int(rng.lognormvariate(3, 0.8)))
        yield {"input_ids": [(start + n) % 32 for n in range(length)]}


def new_loader():
    stream = IterableDataset.from_generator(documents)
    collator = DataCollatorWithFlattening(block_mask="causal")
    return Loader(stream, collator, pack=CAPACITY, shuffle=True, window=500)


torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
model = LlamaForCausalLM(config)
optimizer = torch.optim.Adam(model.parameters(), 0.01)


def train(loader, steps):
    tokens = 0
    for batch in islice(loader, steps):
        loss = model(**batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tokens += batch.input_ids.numel()
    step = loader.state_dict()["step"]
    print(f"step {step}: loss {loss.item():.3f}, packs {tokens / steps / CAPACITY:.1%} full")


loader = new_loader()
train(loader, 20)
saved = json.dumps(loader.state_dict())

loader = new_loader()
loader.load_state_dict(json.loads(saved))
train(loader, 20)
