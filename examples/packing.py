"""Packs a dataset, checks that its documents stay apart, and trains a tiny Llama on it.

Needs torch, transformers and datasets. Downloads nothing.
"""

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from fastcollate import DataCollatorWithFlattening, check_packing, pack_dataset

CAPACITY, VOCABULARY = 64, 100

# Each document counts upwards from some number, which a model learns quickly.
rng = np.random.default_rng(0)
lengths = rng.lognormal(2.5, 0.6, 600).astype(int).clip(2, CAPACITY)
ids = [(rng.integers(VOCABULARY) + np.arange(length)) % VOCABULARY for length in lengths]
packs = pack_dataset(Dataset.from_dict({"input_ids": ids}), CAPACITY, position_ids=True)

padded = lengths.sum() / (lengths.reshape(-1, 8).max(axis=1).sum() * 8)
packed = lengths.sum() / (len(packs) * CAPACITY)
print(f"Real tokens: {padded:.0%} in padded batches of 8, {packed:.0%} in {len(packs)} packs.")

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))

print("\nWith positions alone:")
print(check_packing(model, DataCollatorWithFlattening(capacity=CAPACITY)))

print("\nWith a block mask:")
collator = DataCollatorWithFlattening(capacity=CAPACITY, block_mask="causal")
report = check_packing(model, collator)
print(report, end="\n\n")
assert report

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step, batch in enumerate(DataLoader(packs, batch_size=4, shuffle=True, collate_fn=collator)):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step:2}: shape {tuple(batch.input_ids.shape)}, loss {loss.item():.2f}")
