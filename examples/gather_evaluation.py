"""Collects predictions with their references. Runs alone, or under `torchrun`."""

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoTokenizer

from fastcollate import DataCollatorWithPadding, gather

if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")

tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
texts = ["one", "two words", "and then three", "four", "the fifth and last"]
rows = [{**tokenizer(text), "index": n, "reference": text} for n, text in enumerate(texts)]
sampler = DistributedSampler(rows) if dist.is_initialized() else None
loader = DataLoader(rows, 2, sampler=sampler, collate_fn=DataCollatorWithPadding(tokenizer))

# The ids stand in for what `model.generate` would return.
steps = [
    {"index": batch["index"], "generated": batch["input_ids"], "reference": batch["reference"]}
    for batch in loader
]
whole = gather(steps, by="index", pad_values={"generated": tokenizer.pad_token_id})
predictions = tokenizer.batch_decode(whole["generated"], skip_special_tokens=True)
matches = sum(a == b for a, b in zip(predictions, whole["reference"], strict=True))
print(f"{matches} of {len(predictions)} match")

if dist.is_initialized():
    dist.destroy_process_group()
