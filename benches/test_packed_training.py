"""What packing is worth to a real model: the same rows and steps, padded and packed."""

from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

import fastcollate
import workloads

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROWS, STEPS, CAPACITY = 32, 2, 256


def paragraphs(tokenizer):
    """Paragraphs of Python's documentation, drawn at random, so their lengths are natural."""
    texts = sorted({text for topic in topics.values() for text in topic.split("\n\n")})
    chosen = np.random.default_rng(0).choice(len(texts), ROWS, replace=False)
    ids = tokenizer([texts[at] for at in chosen], truncation=True, max_length=CAPACITY).input_ids
    return [{"input_ids": row, "labels": number % 2} for number, row in enumerate(ids)]


# On a CPU, dropout is drawn for every pair of positions on a line, which weighs most on packs.
@pytest.mark.parametrize("dropout", ["on", "off"])
def test_useful_tokens_per_second(race, dropout):
    tokenizer = workloads.tokenizer(MODEL)
    rows = paragraphs(tokenizer)
    lengths = [len(row["input_ids"]) for row in rows]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    head = torch.nn.Linear(model.config.hidden_size, 2)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], 1e-5, fused=True)

    def loss(batch):
        labels = batch.pop("labels")
        states = model(**batch).last_hidden_state
        firsts = states[batch["input_ids"] == tokenizer.cls_token_id]
        return torch.nn.functional.cross_entropy(head(firsts), labels, reduction="sum")

    def train(collator, steps):
        for step in steps:
            loss(collator([rows[at] for at in step])).backward()
            optimizer.step()
            optimizer.zero_grad()

    padding = fastcollate.DataCollatorWithPadding(tokenizer)
    dense = fastcollate.DataCollatorWithFlattening(capacity=CAPACITY, block_mask="bidirectional")
    packs = list(fastcollate.plan_packing(lengths, CAPACITY))
    steps = [
        np.concatenate([packs[at] for at in step])
        for step in np.array_split(range(len(packs)), STEPS)
    ]
    layouts = {
        "fastcollate": (dense, steps),
        "padded": (padding, np.array_split(range(ROWS), STEPS)),
        "padded, sorted by length": (padding, np.array_split(np.argsort(lengths), STEPS)),
    }
    losses, shares = [], []
    for collator, steps in layouts.values():
        batches = [collator([rows[at] for at in step]) for step in steps]
        shares.append(sum(lengths) / sum(batch.input_ids.numel() for batch in batches))
        with torch.no_grad():
            losses.append(sum(float(loss(batch)) for batch in batches))
    assert losses == pytest.approx([losses[0]] * len(layouts), rel=1e-5)

    model.train(dropout == "on")
    real = ", ".join(f"{share:.0%}" for share in shares)
    title = f"training MiniLM on packs, dropout {dropout}, per useful token (real tokens: {real})"
    calls = {name: partial(train, *layout) for name, layout in layouts.items()}
    race(title, calls, per=sum(lengths), rounds=1)
