"""Cases for what commit b2af036 added: objectives, layouts, mixtures and changes of ranks."""

import copy
import itertools
from functools import partial

import fastcollate as fc
from released import loaders, pickles
from released.inputs import Tokenizer, rows_of
from released.stored import digest

_of = partial(partial, return_tensors="np")
_SENTINELS = {"prefix_token": 901, "suffix_token": 902, "middle_token": 903}
_INFILLING = _of(fc.DataCollatorForFillInTheMiddle, Tokenizer(), 0.8, seed=3, **_SENTINELS)
_MASKED = _of(fc.DataCollatorForLanguageModeling, Tokenizer(), mlm_probability=0.4, seed=3)
_UNPAIRED = [
    {"prompt_ids": [5, 6], "completion_ids": row["input_ids"], "label": at % 2 == 0}
    for at, row in enumerate(pickles.ROWS)
]

# What makes the collator, and its rows.
COLLATORS = pickles.CLASSES | {
    "infilling": (_INFILLING, pickles.ROWS),
    "infilling_packed": (partial(_INFILLING, layout=fc.Packed()), pickles.ROWS),
    "infilling_per_example": (partial(_INFILLING, per_example=True), pickles.ROWS),
    "masked_packed": (partial(_MASKED, layout=fc.Packed(capacity=40)), pickles.ROWS),
    "trl_unpaired": (_of(fc.trl.DataCollatorForUnpairedPreference, 0), _UNPAIRED),
}


def next_batch(name, collator):
    return digest(collator(COLLATORS[name][1]))


_ROWS = rows_of(range(loaders.COUNT))
_DATA = {
    "list": lambda: _ROWS,
    "mixture": lambda: fc.mix([_ROWS[:15], _ROWS[15:]], [1, 2]),
    "mixture_by_tokens": lambda: fc.mix([_ROWS[:15], _ROWS[15:]], [2, 1], by="tokens"),
    "stream": lambda: loaders.StreamWithState(_ROWS),
}
_PADDING, _FLATTENING = (loaders.BUDGETS[name][1] for name in ("masked", "pack"))
_BUDGETS = {
    "batch_size": (_PADDING, {"batch_size": 3}),
    "max_tokens": (_PADDING, {"max_tokens": 64}),
    "balance": (_PADDING, {"max_tokens": 64, "balance": True}),
    "pack": (_FLATTENING, {"pack": 48}),
    "repack": (_FLATTENING, {"pack": 48, "repack": True}),
}
LOADER_CASES = [
    f"{data}-{budget}"
    for data, budget in itertools.product(_DATA, _BUDGETS)
    if data != "stream" or budget not in ("balance", "repack")
]


def ranks_of(case, size, state=None):
    data, budget = case.split("-")
    collator, options = _BUDGETS[budget]
    options = options | {"shuffle": True, "seed": 11, "world_size": size}
    options |= {"window": 14, "sharded": False} if data == "stream" else {}
    ranks = [fc.Loader(_DATA[data](), collator(), rank=rank, **options) for rank in range(size)]
    for loader in ranks if state else ():
        loader.load_state_dict(copy.deepcopy(state))
    return ranks


def passes(case, size, state=None):
    """Two passes of each rank. With a state, the first is the rest of its epoch."""
    return [[loaders.one_pass(one), loaders.one_pass(one)] for one in ranks_of(case, size, state)]
