"""The rows that the benchmarks collate."""

import functools
from pydoc_data.topics import topics

import numpy as np

# Rows in a batch, and the shortest and longest row.
SIZES = {"short": (32, 16, 128), "medium": (64, 64, 512), "long": (8, 1024, 8192)}
RATE = 16_000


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


def as_arrays(rows, dtype=None):
    """A single number becomes a NumPy scalar, as in `datasets`."""
    return [{name: np.array(cell, dtype)[()] for name, cell in row.items()} for row in rows]


def as_tensors(rows):
    import torch

    return [{name: torch.tensor(cell) for name, cell in row.items()} for row in rows]


def as_encodings(rows):
    from transformers import BatchEncoding

    return [BatchEncoding(row) for row in rows]


def as_arrow(rows):
    """As a `DataLoader` hands them to the collator."""
    from datasets import Dataset

    import fastcollate

    return fastcollate.zero_copy(Dataset.from_list(rows)).__getitems__(list(range(len(rows))))


CONTAINERS = {
    "lists": list,
    "arrays": as_arrays,
    "tensors": as_tensors,
    "BatchEncoding": as_encodings,
    "Arrow": as_arrow,
}


def of_one_length(count=64, length=512):
    """Medium rows, as the tokenizer gives them with `padding="max_length"`."""
    return [
        {name: (cell + [0] * length)[:length] for name, cell in row.items()}
        for row in rows("medium", count)
    ]


def tagged(rows):
    """With a tag for the first token of each word, and -100 for the quarter that go on with one."""
    rng, tags = np.random.default_rng(1), [-100, 0, 1, 2, 3, 4]
    shares = [0.25, 0.55, 0.05, 0.05, 0.05, 0.05]
    return [
        row | {"labels": [tags[at] for at in rng.choice(6, len(row["input_ids"]), p=shares)]}
        for row in rows
    ]


def translated(sources):
    """With labels that are ids of another length, and without token types."""
    return [
        {name: row[name] for name in ("input_ids", "attention_mask")}
        | {"labels": other["input_ids"]}
        for row, other in zip(sources, rows("medium", len(sources), seed=1), strict=True)
    ]


def _ids(seed=0):
    return [row["input_ids"] for row in rows("medium", seed=seed)]


def supervised():
    """As `SFTTrainer` prepares them: the first third is the prompt, and has no labels."""
    return [
        {"input_ids": row, "labels": [-100] * (len(row) // 3) + same[len(row) // 3 :]}
        for row, same in zip(_ids(), _ids(), strict=True)
    ]


def pairs():
    return [{"chosen_ids": a, "rejected_ids": b} for a, b in zip(_ids(), _ids(1), strict=True)]


def prompted_pairs():
    return [
        {"prompt_ids": row["chosen_ids"][:32]} | {name: cell[32:] for name, cell in row.items()}
        for row in pairs()
    ]


def clips(processor, as_lists):
    """16 clips of 2 to 15 seconds, with 12 labels a second."""
    rng, extractor, found = np.random.default_rng(0), processor.feature_extractor, []
    name = extractor.model_input_names[0]
    for seconds in rng.uniform(2, 15, 16):
        clip = rng.normal(0, 0.1, int(seconds * RATE)).astype(np.float32)
        audio = extractor(clip, sampling_rate=RATE)[name][0]
        labels = rng.integers(4, 32, int(seconds * 12)).tolist()
        found.append({name: audio.tolist() if as_lists else audio, "labels": labels})
    return found


def text_rows(name="google-bert/bert-base-uncased", count=64, prefix="", **options):
    """Python's own documentation, cut into rows of about 64 to 512 tokens."""
    words = iter(" ".join(topics.values()).split())
    lengths = np.random.default_rng(0).integers(45, 350, count)
    texts = [prefix + " ".join(next(words) for _ in range(length)) for length in lengths]
    options |= {"truncation": True, "max_length": 512}
    return [dict(tokenizer(name)(text, **options)) for text in texts]


def batches(rows, batch_size):
    """One shuffled epoch."""
    order = np.random.default_rng(0).permutation(len(rows)).reshape(-1, batch_size)
    return [[rows[at] for at in batch] for batch in order.tolist()]
