"""Loaders of each kind of budget, over each kind of data."""

import itertools
from functools import partial

import numpy as np

import fastcollate as fc
from released.inputs import FIRST_ROW, FIRST_SENTINEL, MASK, Tokenizer, ids_of, rows_of
from released.stored import digest

COUNT = 41
_ROWS = rows_of(range(COUNT))
# In some rows the labels are the longer, and in others the ids.
_TARGETS = [row | {"labels": [5] * (1 + at * 13 % 37)} for at, row in enumerate(_ROWS)]
_CHOICES = [
    {"input_ids": [row["input_ids"], [5] * (1 + at * 13 % 23)], "label": at % 2}
    for at, row in enumerate(_ROWS)
]


def _of(kind, **options):
    return partial(kind, Tokenizer(), return_tensors="np", **options)


_PADDING = _of(fc.DataCollatorWithPadding)
_FLATTENING = partial(fc.DataCollatorWithFlattening, return_tensors="np")
# With no random tokens, which could pass for a row's number.
_MASKED = _of(fc.DataCollatorForLanguageModeling, seed=3, random_replace_prob=0)

# The rows, what makes the collator, and the loader's arguments.
BUDGETS = {
    "batch_size": (_ROWS, _PADDING, {"batch_size": 4}),
    "max_tokens": (_ROWS, _PADDING, {"max_tokens": 96}),
    "max_tokens_and_rows": (_ROWS, _PADDING, {"max_tokens": 96, "batch_size": 4}),
    "buckets": (_ROWS, partial(_PADDING, pad_to_buckets=[12, 24, 40]), {"max_tokens": 120}),
    "seq2seq": (_TARGETS, _of(fc.DataCollatorForSeq2Seq), {"max_tokens": 120}),
    "choices": (_CHOICES, _of(fc.DataCollatorForMultipleChoice), {"max_tokens": 200}),
    "spans": (_ROWS, _of(fc.DataCollatorForSpanCorruption, seed=3), {"max_tokens": 80}),
    "masked": (_ROWS, partial(_MASKED, pad_to_multiple_of=8), {"max_tokens": 96}),
    "pack": (_ROWS, _FLATTENING, {"pack": 72}),
    "two_packs": (_ROWS, _FLATTENING, {"pack": 36, "batch_size": 2}),
}
_ORDERS, _RANKS = ("in_order", "shuffled"), ("1_rank", "3_ranks")
CASES = [
    "-".join(case) for case in itertools.product(BUDGETS, _ORDERS, _RANKS, ("all", "drop_last"))
]


class Stream:
    """Has no length and no state, so a loader resumes it by skipping rows."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class StreamWithState(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            yield self.rows[self.place - 1]

    def set_epoch(self, epoch):
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def _dataset(rows):
    from datasets import Dataset

    return Dataset.from_list(rows)


NUMBERED = {"list": list, "dataset": _dataset}
STREAMS = {
    "stream": Stream,
    "stream_with_state": StreamWithState,
    "iterable_dataset": lambda rows: _dataset(rows).to_iterable_dataset(),
}
STREAM_CASES = [
    case
    for case in CASES
    if case.split("-")[0] in ("batch_size", "max_tokens", "masked", "pack")
    and (case.endswith("all") or "shuffled-3_ranks" in case)
]


def loaders_for(case, source):
    """One for each rank."""
    budget, order, ranks, rest = case.split("-")
    rows, collator, options = BUDGETS[budget]
    size = 3 if ranks == "3_ranks" else 1
    options = options | {"shuffle": order == "shuffled", "seed": 11, "world_size": size}
    options["drop_last"] = rest == "drop_last"
    if source in STREAMS:
        options |= {"window": 14, "sharded": False}
    wrap = (NUMBERED | STREAMS)[source]
    return [fc.Loader(wrap(rows), collator(), rank=rank, **options) for rank in range(size)]


def row_numbers(batch):
    ids = batch["input_ids"]
    if (ids == MASK).any():
        ids = np.where(ids == MASK, batch["labels"], ids)
    return (ids[(ids >= FIRST_ROW) & (ids < FIRST_SENTINEL)] - FIRST_ROW).tolist()


def one_pass(loader):
    """Each batch as its rows' numbers and its digest."""
    return [f"{' '.join(map(str, row_numbers(batch)))}:{digest(batch)}" for batch in loader]


def two_epochs(case, source):
    """By rank, then by epoch."""
    return [[one_pass(loader), one_pass(loader)] for loader in loaders_for(case, source)]


def loader_of_passages():
    """The release planned these batches by `input_ids` alone, though the passages are longer."""
    rows = [
        row | {"passage_input_ids": ids_of(at, len(row["input_ids"]) + 1 + at * 13 % 37)}
        for at, row in enumerate(_ROWS)
    ]
    return fc.Loader(rows, _PADDING(), max_tokens=96, shuffle=True, seed=11)
