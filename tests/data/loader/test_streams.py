"""A loader over rows that can only be read in order."""

import dataclasses
import itertools
import json
import warnings
import weakref
from collections import OrderedDict, UserDict
from collections.abc import Mapping
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node

import fastcollate as fc
from fastcollate import Loader
from processes import on_two_ranks, streamed_training
from tiny import TOKENIZER

ROWS = [{"input_ids": [n + 2] * (1 + n * 7 % 11), "n": n} for n in range(103)]
PADDER = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
LIMITS = [
    {"batch_size": 4},
    {"batch_size": 4, "shuffle": True},
    {"max_tokens": 40, "shuffle": True},
    {"pack": 24},
    {"pack": 16, "batch_size": 3, "shuffle": True},
]


class Plain:
    def __init__(self, rows=ROWS):
        self.rows, self.read = rows, 0

    def __iter__(self):
        for row in self.rows:
            self.read += 1
            yield row


class Stateful(Plain):
    """Goes on from where it is, as torchdata's sources do."""

    at = 0

    def __iter__(self):
        while self.at < len(self.rows):
            self.at, self.read = self.at + 1, self.read + 1
            yield self.rows[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def dataset():
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=3)


def numbers(rows):
    return [row["n"] for row in rows]


def through_json(state):
    return json.loads(json.dumps(state))


def test_batches_by_count_are_full_across_windows():
    batches = list(Loader(Plain(ROWS[:10]), numbers, batch_size=4, window=3))
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert list(Loader(Plain(ROWS[:10]), numbers, batch_size=4, drop_last=True)) == batches[:2]
    assert list(Loader(Plain([]), numbers, pack=8)) == []


@pytest.mark.parametrize("limit", LIMITS, ids=str)
@pytest.mark.parametrize("world_size", [1, 2, 5])
@pytest.mark.parametrize("window", [1, 17, 103, 1000])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_stop_together_and_each_row_is_seen_or_counted(limit, world_size, window, drop_last):
    options = limit | {"world_size": world_size, "window": window, "drop_last": drop_last}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks = [
            list(Loader(Plain(), numbers, rank=rank, sharded=False, **options))
            for rank in range(world_size)
        ]
    assert len({len(batches) for batches in ranks}) == 1
    batches = [batch for batches in ranks for batch in batches]
    seen = [n for batch in batches for n in batch]
    assert len(set(seen)) == len(seen)
    missing = len(ROWS) - len(seen)
    assert drop_last or missing < world_size
    assert len(caught) == (world_size if missing and world_size > 1 else 0)
    assert all(f"left {missing} of the rows over" in str(one.message) for one in caught)
    for batch in batches:
        lengths = [len(ROWS[n]["input_ids"]) for n in batch]
        assert max(lengths) * len(lengths) <= limit.get("max_tokens", np.inf)
        assert sum(lengths) <= limit.get("pack", np.inf) * limit.get("batch_size", 1)


def test_packs_of_an_endless_stream_are_full_and_few_rows_are_held():
    class Row:
        def __init__(self, input_ids):
            self.input_ids = input_ids

    alive, rng = weakref.WeakSet(), np.random.default_rng(0)

    def endless():
        while True:
            for length in rng.lognormal(5.8, 0.8, 1000).clip(1, 2048).astype(int).tolist():
                alive.add(row := Row(input_ids=range(length)))
                yield row

    loader = Loader(endless(), lambda rows: sum(len(row.input_ids) for row in rows), pack=2048)
    tokens, held = zip(*((n, len(alive)) for n in itertools.islice(loader, 10_000)), strict=True)
    assert 0.99 * 2048 <= np.mean(tokens) <= max(tokens) <= 2048
    assert 10_000 <= max(held) <= 20_100


def test_each_epoch_and_window_has_its_own_order_and_the_stream_hears_of_the_epoch():
    data = Plain(ROWS[:40])
    heard = []
    data.set_epoch = heard.append
    loader = Loader(data, numbers, batch_size=20, window=20, shuffle=True)
    (a, b), (c, _) = list(loader), list(loader)
    assert sorted(a) == sorted(c) == list(range(20))
    assert c != a != [n - 20 for n in b]
    assert heard == [0, 1]


@pytest.mark.parametrize("limit", LIMITS, ids=str)
@pytest.mark.parametrize("make", [Plain, Stateful, lambda: iter(ROWS)])
@pytest.mark.filterwarnings("error", "ignore:epoch . ended")
def test_a_state_from_any_step_and_rank_resumes(make, limit):
    def loader(rank):
        return Loader(make(), numbers, window=17, rank=rank, world_size=2, sharded=False, **limit)

    expected, saver = list(loader(1)), loader(0)
    states = [saver.state_dict()] + [saver.state_dict() for _ in saver]
    for step, state in enumerate(states):
        resumed = loader(1)
        resumed.load_state_dict(through_json(state))
        resumed.set_epoch(0)
        assert resumed.state_dict() == state
        assert list(resumed) == expected[step:]
        assert resumed.epoch == 1


def stopped_after(steps, loader):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return through_json(loader.state_dict()), batches


def test_resuming_reads_no_window_before_the_states():
    state, _ = stopped_after(9, Loader(Stateful(), numbers, batch_size=10, window=20))
    resumed = Loader(data := Stateful(), numbers, batch_size=10, window=20)
    resumed.load_state_dict(state)
    assert next(iter(resumed)) == list(range(90, 100))
    assert data.read == 20


@pytest.mark.filterwarnings("error")
def test_a_dataset_resumes_again_and_again():
    data, state, seen = dataset().map(lambda row: row), None, []
    for _ in range(6):
        loader = Loader(data, numbers, batch_size=6, window=20)
        if state:
            loader.load_state_dict(state)
        seen += [n for batch in itertools.islice(loader, 3) for n in batch]
        state = through_json(loader.state_dict())
    assert seen == list(range(len(ROWS)))


@pytest.mark.filterwarnings("error")
def test_a_dataset_resumes_with_its_masks_and_is_left_as_it_was():
    def loader(data):
        collator = fc.DataCollatorForLanguageModeling(TOKENIZER, return_tensors="np")
        return Loader(data, collator, max_tokens=40, window=20, shuffle=True)

    state, rest = stopped_after(12, loader(dataset()))
    assert state["stream"]["source"] is not None
    resumed = loader(data := dataset())
    resumed.load_state_dict(state)
    assert [batch.labels.tolist() for batch in resumed] == [batch.labels.tolist() for batch in rest]
    resumed.set_epoch(0)
    assert sum(len(batch.n) for batch in resumed) == len(list(data)) == len(ROWS)


def test_a_shuffle_buffer_loses_no_row_on_resuming():
    first, resumed = (
        Loader(dataset().shuffle(seed=0, buffer_size=9), numbers, batch_size=5, window=20)
        for _ in range(2)
    )
    state, rest = stopped_after(9, first)
    resumed.load_state_dict(state)
    with pytest.warns(UserWarning, match="skipping 40 rows from the start"):
        assert list(resumed) == list(rest)


def test_a_stored_state_of_version_1_loads():
    stored = """
        {"version": 1, "epoch": 0, "step": 8, "settings": {"rows": null, "batch_size": null,
        "max_tokens": null, "pack": 24, "shuffle": true, "seed": 0, "world_size": 1, "drop_last":
        false, "window": 20, "shard": null}, "data": {"sample": "cf21eeee182111c2", "lengths":
        2431191300}, "order": 743707847, "collator": null, "stream": {"window": 1, "used": 3,
        "source": {"at": 20}}}
    """
    loader = Loader(Stateful(), numbers, pack=24, window=20, shuffle=True)
    loader.load_state_dict(json.loads(stored))
    assert next(iter(loader)) == [23, 34, 37, 33]


@pytest.mark.parametrize(
    ("data", "change", "message"),
    [
        (Stateful(ROWS[::-1]), {}, "rows from 20 on are not those"),
        (Stateful(ROWS[:9]), {}, "rows from 20 on are not those"),
        (Stateful(), {"step": 4}, "or the state is damaged"),
        (Stateful(), {"stream": {"window": 1, "used": 9, "source": None}}, "state is damaged"),
        (Stateful(), {"stream": None}, "state is damaged"),
        (Stateful(), {"stream": {"window": -1}}, "state is damaged"),
        (Plain(), {}, "which a Plain lacks"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(data, change, message):
    state, _ = stopped_after(3, Loader(Stateful(), numbers, batch_size=10, window=20))

    def resume():
        loader = Loader(data, numbers, batch_size=10, window=20)
        loader.load_state_dict(state | change)
        return list(loader)

    with pytest.raises(ValueError, match=message):
        resume()


def test_states_of_streams_and_of_datasets_are_told_apart():
    stream, dataset = (Loader(data, numbers, batch_size=4) for data in (Plain(), ROWS))
    with pytest.raises(ValueError, match="state is for a stream, but"):
        dataset.load_state_dict(stream.state_dict())
    with pytest.raises(ValueError, match="state is for numbered rows, but"):
        stream.load_state_dict(dataset.state_dict())


@pytest.mark.parametrize(
    ("make", "start"), [(Plain, 0), (dataset, 0), (Stateful, 4), (lambda: iter(ROWS), 4)]
)
def test_a_look_at_the_first_batch_loses_no_row(make, start):
    loader = Loader(make(), numbers, batch_size=4)
    assert next(iter(loader)) == [0, 1, 2, 3]
    loader.set_epoch(0)
    assert [n for batch in loader for n in batch] == list(range(start, len(ROWS)))


@pytest.mark.parametrize("steps", [1, 100])
def test_an_iterator_has_no_second_epoch(steps):
    loader = Loader(iter(ROWS), numbers, batch_size=4)
    list(itertools.islice(loader, steps))
    loader.set_epoch(1)
    with pytest.raises(ValueError, match="can't be read from its start again"):
        list(loader)


def test_a_failure_is_not_taken_for_the_end():
    loader = Loader(iter([*ROWS[:25], {"input_ids": [7] * 99}]), numbers, pack=24, window=10)
    with pytest.raises(ValueError, match=r"^row 25, column 'input_ids': 99 tokens"):
        list(loader)
    with pytest.raises(ValueError, match="reading the stream failed earlier"):
        list(loader)


def test_a_collators_error_names_the_row_of_the_stream():
    rows = Plain([*ROWS[:5], ROWS[5] | {"n": None}])
    with pytest.raises(ValueError, match=r"^row 2, column 'n'.*\(row 5 of the dataset\)$"):
        list(Loader(rows, PADDER, batch_size=3, window=2))


def test_a_generator_may_refill_one_dict():
    def refilled():
        row = {}
        for row["n"] in range(4):
            yield row

    assert list(Loader(refilled(), numbers, batch_size=2)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Plain(), {"window": 0}, "window must be an integer"),
        (Plain(), {"pack": 8}, "would keep them apart"),
        (Plain(), {"rank": 0, "world_size": 2}, "pass sharded=True if"),
        (Plain(), {"rank": 0, "world_size": 2, "sharded": True}, "init_process_group"),
        (
            split_dataset_by_node(dataset(), 0, 3),
            {"rank": 0, "world_size": 3},
            "init_process_group",
        ),
        (ROWS, {"window": 10}, "are for streams"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(data, PADDER, batch_size=4, **options)


def test_torchs_iterable_dataset_is_a_stream_even_with_a_length():
    torch = pytest.importorskip("torch")

    class Sized(Plain, torch.utils.data.IterableDataset):
        def __len__(self):
            return len(self.rows)

    collator = fc.DataCollatorWithPadding(TOKENIZER)
    loader = Loader(Sized(), collator, batch_size=100, device="meta")
    assert [(len(batch.n), batch.n.device.type) for batch in loader] == [(100, "meta"), (3, "meta")]
    with pytest.raises(TypeError, match="no len"):
        len(loader)


def test_tensorflow_gets_every_row_of_an_iterator():
    pytest.importorskip("tensorflow")
    batches = Loader(iter(ROWS), PADDER, max_tokens=40, window=20).to_tf_dataset()
    assert sorted(n for batch in batches for n in batch["n"].numpy()) == list(range(len(ROWS)))


@pytest.mark.slow
def test_two_ranks_with_uneven_streams_train_stop_together_and_resume(tmp_path):
    pytest.importorskip("torch")
    first, second = on_two_ranks(streamed_training, tmp_path)
    assert first["weights"] == second["weights"] == first["resumed"] == second["resumed"]
    assert first["losses"][-1] < first["losses"][0] / 2
    seen = first["seen"] + second["seen"]
    assert len(set(seen)) == len(seen) < 300
    for rank in (first, second):
        assert f"left {300 - len(seen)} of the rows over" in rank["warnings"][0]
        assert "left more than 10," in rank["warnings"][-1]


@dataclasses.dataclass
class Feature:
    n: int


@pytest.mark.parametrize("kind", [OrderedDict, UserDict, fc.Batch, SimpleNamespace, Feature])
def test_a_stream_may_fill_one_row_of_any_kind_again_and_again(kind):
    def rows():
        row = kind(n=0)
        for n in range(3):
            (row if isinstance(row, Mapping) else vars(row))["n"] = n
            yield row

    assert list(Loader(rows(), list, batch_size=3)) == [[kind(n=0), kind(n=1), kind(n=2)]]
