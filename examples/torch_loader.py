"""Trains a bag of embeddings from a DataLoader, on a GPU if there is one."""

import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from fastcollate import DataCollatorWithPadding

tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
reviews = {"a fine film": 1, "dull": 0, "funny and very moving": 1, "far too long": 0}
rows = [{**tokenizer(text), "label": label} for text, label in reviews.items()]

device = "cuda" if torch.cuda.is_available() else "cpu"
collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
loader = DataLoader(rows, batch_size=2, collate_fn=collator, pin_memory=device == "cuda")
model = torch.nn.EmbeddingBag(len(tokenizer), 2, padding_idx=tokenizer.pad_token_id).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

for _ in range(10):
    for batch in loader:
        batch = batch.to(device, non_blocking=True)
        loss = torch.nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"loss {loss.item():.3f}")
