"""Objects other than collators that users may have pickled."""

import contextlib
import itertools
import pickle

import numpy as np

import fastcollate as fc
from released.inputs import Tokenizer

ROWS = [{"input_ids": [10 + number] * (1 + number % 7)} for number in range(24)]
TOKENS = np.array([7, 8, 0, 9, 9, 0, 5, 5, 5, 0, 6, 6], np.uint16)


def _loader(data=ROWS, **options):
    collator = fc.DataCollatorForLanguageModeling(Tokenizer(), return_tensors="np", seed=3)
    return fc.Loader(data, collator, **{"max_tokens": 16, "shuffle": True, "seed": 5} | options)


def _resumed(make, make_second=None):
    loader, resumed = make(), (make_second or make)()
    list(loader)
    list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    return resumed


class Stream:
    def __iter__(self):
        return iter(ROWS)


def _table():
    import pyarrow as pa

    return pa.Table.from_pylist(ROWS)


def _dataset():
    import datasets

    return datasets.Dataset.from_list(ROWS)


def _row_error():
    try:
        fc.pad([[1], [None]])
    except fc.RowError as error:
        return error


OBJECTS = {
    "loader": _loader,
    "loader_of_a_rank": lambda: _loader(rank=1, world_size=2, drop_last=True),
    "resumed_loader": lambda: _resumed(_loader),
    "loader_of_a_table": lambda: _loader(_table()),
    "loader_of_a_dataset": lambda: _loader(_dataset()),
    "loader_of_a_stream": lambda: _resumed(lambda: _loader(Stream(), window=10)),
    "batch_sampler": lambda: _resumed(_loader).batch_sampler,
    "zero_copy": lambda: fc.zero_copy(_dataset()),
    "arrow_source": lambda: fc.arrow.arrow_source(_dataset()),
    "packed_stream": lambda: fc.pack_dataset(_dataset().to_iterable_dataset(), 16),
    "plan": lambda: fc.plan_packing([3, 4, 5], 8),
    "report": lambda: fc.PackingReport(True, 0.5, ("Pad.",)),
    # fa95940 has none of these.
    "error": _row_error,
    "loader_on_fewer_ranks": lambda: _resumed(lambda: _loader(rank=0, world_size=2), _loader),
    "warning": lambda: fc.BatchWarning("a warning"),
    "token_rows": lambda: fc.TokenRows.split(TOKENS, 0),
    "windows": lambda: fc.TokenRows.windows(TOKENS, 4, eos_id=0),
    "mixture": lambda: fc.mix([ROWS[:8], ROWS[8:]], [1, 3], by="tokens"),
    "loader_of_token_rows": lambda: _loader(fc.TokenRows.split(TOKENS, 0)),
    "loader_of_a_mixture": lambda: _resumed(lambda: _loader(fc.mix([ROWS[:8], ROWS[8:]], [1, 3]))),
}


def _sampler_of_groups():
    rows = [row | {"query_input_ids": [7] * (9 - len(row["input_ids"]))} for row in ROWS]
    collator = fc.DataCollatorWithPadding(Tokenizer(), return_tensors="np")
    return _resumed(lambda: fc.Loader(rows, collator, max_tokens=16, shuffle=True)).batch_sampler


def write(folder):
    groups = _sampler_of_groups(), list(_sampler_of_groups())
    (folder / "pickles" / "sampler_and_its_rest.pickle").write_bytes(pickle.dumps(groups, 4))
    for name, make in OBJECTS.items():
        with contextlib.suppress(AttributeError, ValueError):
            (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(make(), 4))
