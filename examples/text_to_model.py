"""From text to a trained tiny language model: tokenize once, batch by tokens, stop and resume.

The text is Python's own documentation. Needs torch, transformers, pyarrow and filelock.
"""

import json
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from fastcollate import DataCollatorForLanguageModeling, Loader, cached

MAX_LENGTH, EPOCHS = 64, 3

paragraphs = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]
# A small vocabulary keeps the model's last layer, and so this run, small.
tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
tokenizer = tokenizer.train_new_from_iterator(paragraphs, vocab_size=500, show_progress=False)


def tokenize():
    print(f"tokenizing {len(paragraphs)} paragraphs")
    return tokenizer(paragraphs, truncation=True, max_length=MAX_LENGTH)


def make_loader(directory):
    rows = cached(directory, tokenize, key=[tokenizer, paragraphs, MAX_LENGTH])
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=4)
    return Loader(rows, collator, max_tokens=2048, shuffle=True, device=device)


class NextToken(torch.nn.Module):
    """Predicts each token from the three before it."""

    def __init__(self, tokens, width=32):
        super().__init__()
        self.embed = torch.nn.Embedding(tokens, width)
        self.mix = torch.nn.Conv1d(width, width, kernel_size=3, padding=2)
        self.predict = torch.nn.Linear(width, tokens)

    def forward(self, input_ids, labels):
        hidden = self.mix(self.embed(input_ids).mT)[..., : input_ids.shape[1] - 1].mT.tanh()
        logits = self.predict(hidden).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())


def train(loader, stop_after=None):
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = model(batch.input_ids, batch.labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == stop_after:
                return
        print(f"epoch {epoch}: loss {sum(losses[-len(loader) :]) / len(loader):.2f}")


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = NextToken(len(tokenizer)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
losses = []

# Windows can't delete a file that is still mapped.
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
    loader = make_loader(directory)
    train(loader, stop_after=len(loader) + 10)
    checkpoint = json.dumps(loader.state_dict())
    print(f"stopped after {len(losses)} steps, with a state of {len(checkpoint)} bytes")

    # As a restarted job would: the tokens come from the cache, and no batch is repeated.
    loader = make_loader(directory)
    loader.load_state_dict(json.loads(checkpoint))
    train(loader)

print(f"{len(losses)} steps for {EPOCHS} epochs of {len(loader)}")
print(f"loss {losses[0]:.2f} at the first step, {losses[-1]:.2f} at the last")
