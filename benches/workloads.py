"""The rows that the benchmarks collate."""

import functools
from pydoc_data.topics import topics

import numpy as np

# Rows in a batch, and the shortest and longest row.
SIZES = {"short": (32, 16, 128), "medium": (64, 64, 512), "long": (8, 1024, 8192)}


@functools.cache
def tokenizer(name="google-bert/bert-base-uncased"):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def rows(size, count=None, seed=0):
    """Rows as BERT's tokenizer gives them: three lists, and a separate object for each id."""
    batch_size, shortest, longest = SIZES[size]
    rng = np.random.default_rng(seed)
    return [
        {
            "input_ids": [101, *rng.integers(1000, 30000, length - 2).tolist(), 102],
            "token_type_ids": [0] * (length // 2) + [1] * (length - length // 2),
            "attention_mask": [1] * length,
        }
        for length in rng.integers(shortest, longest + 1, count or batch_size).tolist()
    ]


def as_arrays(rows, dtype="int64"):
    return [{name: np.array(cell, dtype) for name, cell in row.items()} for row in rows]


def text_rows(name="google-bert/bert-base-uncased", count=64, prefix=""):
    """Python's own documentation, cut into rows of about 64 to 512 tokens."""
    words = iter(" ".join(topics.values()).split())
    lengths = np.random.default_rng(0).integers(45, 350, count)
    texts = [prefix + " ".join(next(words) for _ in range(length)) for length in lengths]
    return [dict(tokenizer(name)(text, truncation=True, max_length=512)) for text in texts]


def batches(rows, batch_size):
    """One shuffled epoch."""
    order = np.random.default_rng(0).permutation(len(rows)).reshape(-1, batch_size)
    return [[rows[at] for at in batch] for batch in order.tolist()]
