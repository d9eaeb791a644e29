"""Trains a bag of embeddings with a jitted step. Buckets keep it to two compilations."""

import jax
import jax.numpy as jnp
from transformers import AutoTokenizer

from fastcollate import Batch, DataCollatorWithPadding

tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
reviews = {"a fine film": 1, "dull": 0, "funny and very moving, to the end": 1, "far too long": 0}
rows = [{**tokenizer(text), "label": label} for text, label in reviews.items()]
collator = DataCollatorWithPadding(tokenizer, return_tensors="jax", pad_to_buckets=(8, 32))


def loss_of(table: jax.Array, batch: Batch) -> jax.Array:
    logits = (table[batch["input_ids"]] * batch["attention_mask"][..., None]).sum(1)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["labels"][:, None], 1).mean()


@jax.jit
def step(table: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of)(table, batch)
    return table - 0.3 * gradient, loss


table = jnp.zeros((len(tokenizer), 2))
for _ in range(10):
    for start in (0, 2):
        table, loss = step(table, collator(rows[start : start + 2]))
print(f"loss {loss:.3f}")
