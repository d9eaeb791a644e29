"""Trains a tiny encoder to match questions with answers, each padded to its own width."""

import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from fastcollate import DataCollatorWithPadding

PAIRS = {
    "capital of France": "Paris lies on the Seine, and has been the seat of government for long.",
    "who wrote Emma": "Jane Austen published it in 1815.",
    "boiling point of water": "At sea level, 100 degrees Celsius.",
    "largest planet": "Jupiter outweighs all the others together.",
}
tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
rows = [{"query": tokenizer(query), "passage": tokenizer(text)} for query, text in PAIRS.items()]
batch = DataCollatorWithPadding(tokenizer)(rows)

torch.manual_seed(0)
model = BertModel(
    BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
)
optimizer = torch.optim.Adam(model.parameters(), 0.02)


def embed(group):
    mask = group.attention_mask[..., None]
    return (model(**group).last_hidden_state * mask).sum(1) / mask.sum(1)


answers = torch.arange(len(rows))
for _ in range(20):
    scores = embed(batch.query) @ embed(batch.passage).T
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(scores, answers).backward()
    optimizer.step()
print({name: tuple(group.input_ids.shape) for name, group in batch.items()})
print(f"{(scores.argmax(1) == answers).sum()} of {len(rows)} matched")
